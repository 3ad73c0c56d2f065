PYTHON ?= python3
BIN := .venv/bin
LABEL_BIN := .venv-label/bin
# Two processes of one thread each are much faster than one with two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

# SCAN reaches the shell as a variable, so that any path stays a path.
override SCAN := $(value SCAN)
export SCAN

.PHONY: demo test lint test-device test-screening test-slow test-label test-lowest test-package label-env

demo: .venv/.installed
ifeq ($(SCAN),)
	$(BIN)/nodule-cad phantom out/phantom.nii.gz
	$(BIN)/nodule-cad detect out/phantom.nii.gz -o out
else
	$(BIN)/nodule-cad detect -o out -- "$$SCAN"
endif
	@cat out/findings.csv
	@echo "Open out/index.html for the report."

test: .venv/.dev
	$(PYTEST)

test-device: .venv/.dev
	$(PYTEST) -m "device and not slow"

test-screening: .venv/.dev
	$(PYTEST) --dist loadfile -m screening

test-slow: .venv/.dev
	$(PYTEST) -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-label: .venv/.dev label-env
	$(BIN)/python -m pytest -m label

test-lowest: .venv/.dev .venv-lowest/.installed
	$(BIN)/python -m pytest -m lowest

test-package: .venv/.dev
	$(BIN)/python -m pytest -m package

label-env: .venv-label/.installed

.venv/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

.venv-label/.installed: pyproject.toml requirements.txt $(wildcard requirements/label*.txt)
	$(PYTHON) -m venv .venv-label
	$(LABEL_BIN)/pip install --quiet --no-compile -r requirements.txt -r requirements/label.txt
	$(LABEL_BIN)/pip install --quiet --no-compile --no-deps -r requirements/label-no-deps.txt
	touch $@

.venv-lowest/.installed: pyproject.toml requirements.txt requirements/lowest.py
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) requirements/lowest.py >.venv-lowest/requirements.txt
	.venv-lowest/bin/pip install --quiet --no-compile -r .venv-lowest/requirements.txt -e .
	touch $@
