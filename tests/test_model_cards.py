"""Retrained bundles carry their own model card, version and outline calibration."""

import json
import re
import shutil
import zipfile

import monai.bundle
import pytest
from support import BRIEF, BUNDLES, ROOT, contents, read_json, run_bundle

from nodule_cad.cli import main
from nodule_cad.detection.outline_calibration import CALIBRATION_FILE, OutlineCalibration
from nodule_cad.engines.training.deploy import deploy_run
from nodule_cad.engines.training.model_cards import CARD, METADATA
from nodule_cad.store.layout import BUNDLES as BUNDLE_NAMES
from nodule_cad.store.layout import CALIBRATION, PARTS, PIPELINE, WEIGHTS
from nodule_cad.store.networks import outline_weights
from nodule_cad.store.weights import read_weights, save_weights
from nodule_cad.tools.pack import bundle_files

DETERMINER, DETECTOR = PARTS["determiner"], PARTS["detector"]
DEFAULT_CALIBRATION = OutlineCalibration.get_default()
SCRATCH_OPTIONS = {**BRIEF, "steps_per_epoch": 1, "from_scratch": True, "train::trainer::first_hard_places": None}


@pytest.fixture
def bundle_directory(tmp_path):
    return shutil.copytree(BUNDLES, tmp_path / "bundles")


@pytest.fixture(scope="module")
def scratch_run(prepared, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("scratch") / "run"
    run_bundle(DETERMINER, "train.json", dataset_dir=prepared, output_dir=run_directory, **SCRATCH_OPTIONS)
    return run_directory


def perturb_weights(source_path, target_path, offset=0.01):
    state = read_weights(source_path)
    name = next(iter(state))
    save_weights({**state, name: state[name] + offset}, target_path)


def extract_bundle(name, directory):
    for path, content in bundle_files(None)[name].items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)
    return directory


def assert_custom_provenance(files, name):
    """`files` maps a bundle's relative paths to their bytes."""
    card, metadata = files[CARD].decode(), json.loads(files[METADATA])
    assert metadata["version"] != read_json(BUNDLES / name / METADATA)["version"]
    assert list(metadata["changelog"]) == [metadata["version"]] and metadata["version"] in card
    assert "Not measured" in card and not re.search(r"CPM|Dice|\b0\.\d{2,3}\b(?!\.)", card)


def assert_shipped_provenance(files, name):
    assert all(files[path] == (BUNDLES / name / path).read_bytes() for path in (CARD, METADATA))


def test_adopted_scratch_determiner_has_default_calibration_and_own_card(scratch_run, tmp_path):
    assert read_json(scratch_run / CALIBRATION_FILE) == DEFAULT_CALIBRATION.to_json()
    assert main(["adopt", str(scratch_run), "--into", str(tmp_path)]) == 0
    assert read_json(tmp_path / DETERMINER / CALIBRATION) == DEFAULT_CALIBRATION.to_json()
    for name in BUNDLE_NAMES:
        check = assert_custom_provenance if name in (DETERMINER, PIPELINE) else assert_shipped_provenance
        check(contents(tmp_path / name), name)
    schema_path = ROOT / "tests" / "monai" / "meta_schema_20240725.json"
    monai.bundle.verify_metadata(str(tmp_path / PIPELINE / METADATA), filepath=schema_path)
    adopted = contents(tmp_path)
    assert main(["adopt", "--into", str(tmp_path)]) == 0
    assert contents(tmp_path) == adopted


def test_shipped_calibration_in_earlier_scratch_run_is_discarded(scratch_run, bundle_directory, tmp_path):
    run_directory = shutil.copytree(scratch_run, tmp_path / "run")
    shutil.copy(BUNDLES / DETERMINER / CALIBRATION, run_directory)
    assert OutlineCalibration.beside(run_directory / "model.pt") == DEFAULT_CALIBRATION
    for name in ("model.pt", "trained_on.txt"):  # As an earlier release's `adopt` left it.
        shutil.copy(run_directory / name, bundle_directory / DETERMINER / "models")
    assert OutlineCalibration.beside(bundle_directory / DETERMINER / WEIGHTS) == DEFAULT_CALIBRATION
    assert json.loads(bundle_files(bundle_directory)[DETERMINER][CALIBRATION]) == DEFAULT_CALIBRATION.to_json()


def test_every_zip_has_own_cards_for_replaced_weights(bundle_directory, tmp_path):
    perturb_weights(BUNDLES / DETECTOR / WEIGHTS, bundle_directory / DETECTOR / WEIGHTS)
    before = contents(bundle_directory)
    assert main(["pack", "--bundles", str(bundle_directory), "-o", str(tmp_path / "zips")]) == 0
    assert contents(bundle_directory) == before
    for zip_name in BUNDLE_NAMES:
        with zipfile.ZipFile(tmp_path / "zips" / f"{zip_name}.zip") as archive:
            for name in BUNDLE_NAMES:
                prefix = zip_name if name == zip_name else f"{zip_name}/bundles/{name}"
                check = assert_custom_provenance if name in (DETECTOR, PIPELINE) else assert_shipped_provenance
                check({path: archive.read(f"{prefix}/{path}") for path in (CARD, METADATA)}, name)


def test_version_follows_weights_and_user_text_is_kept(bundle_directory):
    root, versions = bundle_directory / DETECTOR, set()
    for offset in (0.01, 0.02):
        perturb_weights(BUNDLES / DETECTOR / WEIGHTS, root / WEIGHTS, offset)
        assert main(["adopt", "--into", str(bundle_directory)]) == 0
        versions.add(read_json(root / METADATA)["version"])
        (root / CARD).write_text((root / CARD).read_text() + f"Our note {offset}\n")
    assert len(versions) == 2 and (root / CARD).read_text().endswith("Our note 0.01\nOur note 0.02\n")
    assert (root / CARD).read_text().count("Not measured") == 1


def test_recalibrated_pipeline_has_own_card(bundle_directory):
    content = read_json(path := bundle_directory / PIPELINE / CALIBRATION)
    content["modes"]["fused"]["threshold"] = 0.45
    path.write_text(json.dumps(content))
    files = bundle_files(bundle_directory)
    assert_custom_provenance(files[PIPELINE], PIPELINE)
    assert_shipped_provenance(files[DETECTOR], DETECTOR)


def test_monai_label_training_updates_card_and_calibration(prepared, tmp_path):
    root = extract_bundle(DETERMINER, tmp_path / DETERMINER)
    options = {**SCRATCH_OPTIONS, "dataset_dir": prepared, "output_dir": root / "runs", "deploy_to": root / "models"}
    run_bundle(DETERMINER, "train.json", root=tmp_path, **options)
    assert read_json(root / CALIBRATION) == DEFAULT_CALIBRATION.to_json()
    assert_custom_provenance(contents(root), DETERMINER)
    assert_custom_provenance(contents(root / "bundles" / PIPELINE), PIPELINE)


def test_deployed_pipeline_run_keeps_both_calibrations_apart(tmp_path):
    root, run_directory = extract_bundle(PIPELINE, tmp_path / PIPELINE), tmp_path / "run"
    run_directory.mkdir()
    perturb_weights(root / WEIGHTS, run_directory / "model.pt")
    DEFAULT_CALIBRATION.write(run_directory)
    deploy_run(run_directory, root / "models", root)
    assert read_json(root / CALIBRATION) == read_json(BUNDLES / PIPELINE / CALIBRATION)
    assert OutlineCalibration.beside(outline_weights(BUNDLES / PIPELINE, root / WEIGHTS)) == DEFAULT_CALIBRATION
    assert_custom_provenance(contents(root), PIPELINE)
    assert_custom_provenance(contents(root / "bundles" / DETERMINER), DETERMINER)
