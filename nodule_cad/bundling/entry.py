"""What `python -m monai.bundle run` calls: checks the options, and runs the config's engine."""

import sys
from itertools import pairwise
from pathlib import Path

import torch
from monai.bundle import ConfigParser

from data_prep.errors import InputError
from nodule_cad.memory import tune_process
from nodule_cad.options import whole_number
from nodule_cad.store.configs import Config, as_config_path, build, check_names, read_config, running_workflow
from nodule_cad.store.layout import JOBS, check_code
from nodule_cad.store.migration import migrated

_MONAI_OWN = {"_meta_", "imports", "initialize", "finalize", "tracking_uri", "experiment_name", "run_name"}
_MONAI_OWN |= {"save_execute_config", "execute_config", "is_not_rank0", "trainer", "validator", "evaluator"}
_PATH_OPTIONS = ("bundle_root", "dataset_dir", "output_dir", "prior", "patients", "weights", "vgg_weights")


def run(job: str, item: str) -> None:
    """Run the config's `item`. `job` names the config file whose options apply.

    A Python caller gets an exception. The command ends with one line, where MONAI would print a long traceback.
    """
    if not _is_the_command():
        return _run(job, item)
    tune_process()
    try:
        _run(job, item)
    except InputError as error:
        raise SystemExit(str(error)) from None


def _run(job: str, item: str) -> None:
    config = _checked_config(job)
    if job == "train.json":
        torch.manual_seed(whole_number("seed", config["seed"], minimum=0))
    if problem := build(config, item).run_job():
        raise InputError(problem)


def _is_the_command() -> bool:
    return sys.orig_argv[-len(sys.argv) :][:1] == ["monai.bundle"]


def _checked_config(job: str) -> Config:
    workflow = running_workflow()
    if workflow is None:
        raise InputError("Run this config with 'python -m monai.bundle run' or a ConfigWorkflow.")
    given = {**workflow.parser.get(), **_paths_as_typed()}
    root = Path(str(given.get("bundle_root") or workflow.config_root_path.resolve().parent))
    check_code(root)
    given = migrated(given, root)
    own = read_config(root, *(("inference.json", job) if job == "evaluate.json" else (job,)))
    known = set(own) | _MONAI_OWN
    for overlay in (root / "configs").glob("*.json"):
        if overlay.name not in (*JOBS, "metadata.json"):
            known |= ConfigParser.load_config_file(overlay).keys()
    if job == "evaluate.json":  # MONAI's habit is to lay it over train.json.
        known |= read_config(root, "train.json").keys()
    config = {**own, **given, "bundle_root": str(root)}
    check_names(given, known, config)
    return {**config, **{name: as_config_path(config[name]) for name in _PATH_OPTIONS if name in config}}


def _paths_as_typed() -> dict[str, str]:
    """Fire reads `1_000` or `20240101` as a number and cuts `scan#1.nii` at the '#', so take paths from argv."""
    if not _is_the_command():
        return {}
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    pairs = ((flag[2:].replace("-", "_"), value) for flag, value in pairwise(words))
    typed = {name: value for name, value in pairs if name in _PATH_OPTIONS and value != "None" and value[:2] != "--"}
    return {name: value for name, value in typed.items() if not value.startswith("[") or Path(value).exists()}
