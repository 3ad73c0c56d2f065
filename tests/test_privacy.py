"""Names, ids and private paths stay out of the console, the results and the zips."""

import sys
import zipfile

import pytest
from support import (
    BRIEF,
    BUNDLES,
    HEADER,
    around_nodule,
    contents,
    listed,
    python,
    run_bundle,
    slices_of,
    table,
    write_series,
)

from data_prep.phantom import chest_phantom
from data_prep.training_set.splits import pseudonym
from nodule_cad import InputError
from nodule_cad.cli import main
from nodule_cad.store.layout import PARTS, PIPELINE

PATIENT, SERIES, OTHER_SERIES = "4711234", "1.2.276.0.99.20240101.1", "1.2.276.0.99.20250101.2"
DETECTOR = PARTS["detector"]


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
def test_a_run_shows_no_name_and_no_folder_that_was_not_typed(phantom, tmp_path):
    names = {"PatientName": "Rumpelstilz", "ReferringPhysicianName": "Rumpelstilz", "PatientBirthDate": "Rumpelstilz"}
    write_series(slices_of(around_nodule(phantom), **names), (home := tmp_path / "Rumpelstilz") / "ct")
    (home / "ct" / "broken.mha").write_text("ObjectType = Image\n")
    config = BUNDLES / PIPELINE / "configs" / "inference.json"
    options = ("--dataset_dir", "ct", "--output_dir", "out", "--search_region", "whole")
    done = python("-m", "monai.bundle", "run", "--config_file", config, *options, cwd=home, check=False)
    assert "1 ok, 1 refused" in done.stdout and "Rumpelstilz" not in done.stdout + done.stderr
    naming = [name[-6:] for name, content in contents(home / "out").items() if b"Rumpelstilz" in content]
    assert sorted(naming) == ["eg.dcm", "sr.dcm"]
    assert any(str(home) in path.read_text() for path in (home / "out" / ".nodule-cad").rglob("*.json"))


def prepare(folder, series, seed):
    chest = chest_phantom(spacing_kji_mm=(2.5, 2, 2), seed=seed)
    write_series(slices_of(chest, PatientID=PATIENT, SeriesInstanceUID=series), folder / "ct")
    annotations = table(folder / "a.csv", HEADER, *listed(series))
    assert main(["prepare", str(folder / "ct"), "--annotations", annotations, "-o", str(folder / "data")]) == 0
    return folder / "data"


def assert_guarded(bundles, data):
    with pytest.raises(InputError, match="trained on the patients of 1 of these 1"):
        run_bundle(PIPELINE, "evaluate.json", root=bundles, dataset_dir=data, output_dir=data / "figures", split="all")


@pytest.mark.parametrize("listed_by", ["this release", "version 0.1"])
def test_a_zip_names_nobody_and_still_guards_its_training_patients(listed_by, tmp_path, monkeypatch):
    trained, next_year = prepare(tmp_path / "a", SERIES, 0), prepare(tmp_path / "b", OTHER_SERIES, 1)
    run_bundle(DETECTOR, "train.json", dataset_dir=trained, output_dir=tmp_path / "run", **BRIEF)
    ours = tmp_path / "ours"
    assert main(["adopt", str(tmp_path / "run"), "--into", str(ours)]) == 0
    secrets = [secret.encode() for secret in (PATIENT, SERIES, pseudonym(PATIENT)[-16:], str(tmp_path))]
    assert not [name for name, content in contents(ours).items() if any(secret in content for secret in secrets)]
    if listed_by == "version 0.1":
        for file in (
            *(ours / DETECTOR / "models").glob(".nodule-cad/*"),
            ours / DETECTOR / "models/trained_on_scans.txt",
        ):
            file.unlink()
        table(ours / DETECTOR / "models" / "trained_on.txt", "LIDC-IDRI-0001", pseudonym(PATIENT))
        table(ours / DETECTOR / "models" / "trained_on_series.txt", SERIES)
    assert main(["pack", "--bundles", str(ours), "-o", str(tmp_path / "zips")]) == 0
    for path in (tmp_path / "zips").iterdir():
        with zipfile.ZipFile(path) as archive:
            assert not [name for name in archive.namelist() if any(s in archive.read(name) for s in secrets)]
    zipfile.ZipFile(tmp_path / "zips" / f"{PIPELINE}.zip").extractall(unzipped := tmp_path / "unzipped")
    assert "LIDC-IDRI-0001" in (unzipped / PIPELINE / "models" / "trained_on.txt").read_text()
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert_guarded(unzipped, next_year)
    monkeypatch.setenv("NODULE_CAD_KEY", str(tmp_path / "someone else's key"))
    assert_guarded(ours, next_year)
    if listed_by == "this release":
        assert_guarded(unzipped, trained)
