"""What users stored with an earlier release opens whole. Each test has that release write it."""

import json
import shutil

import monai.bundle
import pytest
import torch
from support import (
    BRIEF,
    RELEASE,
    WITHOUT_LOBES,
    around_nodule,
    contents,
    nearest,
    read_json,
    rows,
    run_bundle,
    save,
    slices_of,
    write_series,
)

from nodule_cad import Detector, InputError, Result
from nodule_cad.cli import main
from nodule_cad.store.layout import PARTS, PIPELINE
from nodule_cad.store.weights import read_weights

DETECTOR = PARTS["detector"]


@pytest.fixture(scope="module")
def stored(released, prepared, phantom, tmp_path_factory):
    """Prepared data, a run, bundles that adopted it, and what those found in a crop."""
    root, scans = tmp_path_factory.mktemp("stored"), prepared.parent
    tables = ("--annotations", scans / "annotations.csv", "--split", scans / "split.csv")
    released("-m", "nodule_cad", "prepare", scans / "subset0", *tables, "--partial", "-o", root / "prepared")
    options = {**BRIEF, "dataset_dir": root / "prepared", "output_dir": root / "run"}
    flags = (f"--{name}={value}" for name, value in options.items())
    released("-m", "monai.bundle", "run", "--config_file", f"bundles/{DETECTOR}/configs/train.json", *flags)
    released("-m", "nodule_cad", "adopt", root / "run", "--into", root / "bundles")
    crop = save(around_nodule(phantom), root / "crop.nii")
    search = ("--search-region", "whole", "--outputs", "tables", "--bundles", root / "bundles")
    released("-m", "nodule_cad", "detect", crop, "-o", root / "out", *search)
    return root


def test_adopted_bundles_give_the_same_nodules_and_stay_as_they_are(stored, tmp_path):
    before, expected = contents(stored / "bundles"), Result.load(stored / "out" / "crop" / "findings.json")
    result = Detector(bundles=stored / "bundles", search_region="whole").detect(stored / "crop.nii")
    assert result.candidates and result.candidates == expected.candidates
    assert result.weights.items() >= expected.weights.items()
    options = {"dataset_dir": stored / "crop.nii", "output_dir": tmp_path, "search_region": "whole"}
    run_bundle(PIPELINE, "inference.json", root=stored / "bundles", **options)
    assert rows(tmp_path / "candidates.csv") == rows(stored / "out" / "candidates.csv")
    assert contents(stored / "bundles") == before


def test_adopted_bundles_can_be_upgraded_loaded_and_packed(stored, tmp_path):
    bundles = shutil.copytree(stored / "bundles", tmp_path / "bundles")
    assert main(["pack", "--bundles", str(bundles), "-o", str(tmp_path / "zips")]) == 0
    assert main(["adopt", "--into", str(bundles)]) == 0
    loaded, adopted = monai.bundle.load(DETECTOR, bundle_dir=bundles), read_weights(stored / "run" / "model.pt")
    assert all(torch.equal(weight, adopted[name].to(weight)) for name, weight in loaded.state_dict().items())
    result = Detector(bundles=bundles, search_region="whole").detect(stored / "crop.nii")
    assert result.candidates == Result.load(stored / "out" / "crop" / "findings.json").candidates


def test_a_run_goes_on_with_its_prepared_data_and_is_adopted(stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    assert main(["adopt", str(run), "--into", str(tmp_path / "bundles")]) == 0
    options = {**BRIEF, "epochs": 2, "dataset_dir": stored / "prepared", "output_dir": run}
    with pytest.raises(InputError, match="other settings"):
        run_bundle(DETECTOR, "train.json", **options, learning_rate=0.1)
    run_bundle(DETECTOR, "train.json", **options)
    assert torch.load(run / "checkpoint.pt", weights_only=True)["epoch"] == 2


def test_five_bundles_keep_their_sizes_and_gain_the_guidelines(released, release_at, phantom, tmp_path):
    crop, bundles = save(around_nodule(phantom), tmp_path / "crop.nii"), release_at(WITHOUT_LOBES) / "bundles"
    released(
        "-m", "nodule_cad", "detect", crop, "-o", tmp_path / "out", "--search-region", "whole", commit=WITHOUT_LOBES
    )
    (old,) = Result.load(tmp_path / "out" / "crop" / "findings.json").findings
    result = Detector(bundles=bundles, search_region="whole", guideline="fleischner").detect(crop)
    kept = ("probability", "volume_mm3", "long_axis_mm", "short_axis_mm", "texture", "lung_rads")
    assert [getattr(result.findings[0], name) for name in kept] == [getattr(old, name) for name in kept]
    assert (result.guideline, result.findings[0].spiculated) == ("fleischner", None)


@pytest.mark.parametrize("commit", [RELEASE, WITHOUT_LOBES])
def test_an_output_folder_is_read_and_counts_as_ours(commit, released, quick, phantom, tmp_path):
    write_series(slices_of(around_nodule(phantom), SeriesInstanceUID="1.2.3"), tmp_path / "in" / "series")
    save(around_nodule(phantom, 1), tmp_path / "in" / "crop.nii")
    out = tmp_path / "out"
    released("-m", "nodule_cad", "detect", tmp_path / "in", "-o", out, "--search-region", "whole", commit=commit)
    before, stored = contents(out), read_json(out / "crop" / "findings.json")["findings"][0]
    old = [Result.load(out / name / "findings.json") for name in ("crop", "1.2.3")]
    assert json.loads(json.dumps(old[0].to_json()))["findings"][0].items() >= stored.items()

    (out / "crop" / "report.html").write_bytes(before["crop/report.html"] + b"my note")
    with pytest.raises(InputError, match=r"report\.html would be replaced"):
        quick.run(tmp_path / "in", out)
    (out / "crop" / "report.html").write_bytes(before["crop/report.html"])

    new = [outcome.result for outcome in quick.run(tmp_path / "in", out)]
    for now, then in zip(new, old, strict=True):
        place = then.findings[0].center_lps_mm
        assert nearest(now.findings, place).center_lps_mm == pytest.approx(place, abs=1)
    assert contents(out).keys() == before.keys() and str(tmp_path) not in (out / "crop" / "findings.json").read_text()
