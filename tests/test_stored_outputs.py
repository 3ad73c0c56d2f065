"""Output directories that commit 1a9c85c wrote open without loss, and accept new visits and corrections.

They hold findings.json 4, corrections.json 1 and `.nodule-cad/` 1. The stubbed networks stand for new weights.
"""

import json
import shutil
from pathlib import Path

import pytest
from stored_outputs import extract_fixture
from stub_networks import SITES, get_series_uid
from support import ROOT, contents, nearest, read_json, rows, table

from custom_nets import int8
from nodule_cad import Detector, Result
from nodule_cad.cli import main
from nodule_cad.store.corrections import Corrections

pytestmark = pytest.mark.screening
COMMIT = "1a9c85c"
FIRST, SECOND, THIRD = map(get_series_uid, (2021, 2022, 2023))


@pytest.fixture(autouse=True)
def extracted_fixture(tmp_path, monkeypatch):
    monkeypatch.chdir(extract_fixture(ROOT / "tests" / "fixtures" / f"outputs-{COMMIT}.tar.xz", tmp_path))


def load_result(output_directory, scan_id):
    return Result.load(Path(output_directory, scan_id, "findings.json"))


def get_patient_codes(output_directory):
    return {row["seriesuid"]: row["patient"] for row in rows(Path(output_directory, "scans.csv"))}


def read_corrections(output_directory):
    return {path.parent.name: Corrections.load(path.parent) for path in Path(output_directory).glob("*/corr*.json")}


def apply_correction(output_directory, scan_id, action, site=None):
    cells = (scan_id, action, *SITES.get(site, ()))
    file = table(Path("new.csv"), "seriesuid,action,coordX,coordY,coordZ", ",".join(map(str, cells)))
    assert main(["correct", output_directory, file]) == 0


def assert_subset(stored, loaded):
    """Every value in `stored` is in `loaded`, at any depth. `loaded` may have more keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_subset(value, loaded[key])
    elif isinstance(stored, list):
        for pair in zip(stored, loaded, strict=True):
            assert_subset(*pair)
    else:
        assert loaded == stored


def assert_first_visit_is_corrected(output_directory):
    result = load_result(output_directory, FIRST)
    assert [finding.holds(SITES["left_upper"]) for finding in result.rejected] == [True]
    edited = nearest(result.findings, SITES["left_lower"])
    assert (edited.size_mm, edited.review) == (13, "accepted")
    assert nearest(result.findings, SITES["right_upper"]).holds(SITES["right_upper"])


def test_every_stored_value_is_loaded():
    result_paths, correction_paths = (list(Path().glob(f"*/*/{name}.json")) for name in ("findings", "corrections"))
    assert (len(result_paths), len(correction_paths)) == (8, 5)
    for path in result_paths:
        stored = read_json(path)
        assert stored.pop("format_version") == 4 and stored.pop("run")
        assert_subset(stored, json.loads(json.dumps(Result.load(path).to_json())))
    for path in correction_paths:
        Corrections.load(path.parent).save(Path("saved"))
        assert read_json(path)["format_version"] == 1
        assert_subset(read_json(path)["corrections"], read_json(Path("saved/corrections.json"))["corrections"])


@pytest.mark.parametrize(
    "arguments",
    ["scans/2023 -o cohort", "scans -o cohort", "scans/2023 -o interrupted"],
    ids=["new_visit", "all_scans", "resume"],
)
def test_a_cohort_accepts_a_new_visit(stub_networks, arguments):
    output_directory = arguments.split()[-1]
    codes, corrections = get_patient_codes("cohort"), read_corrections(output_directory)
    file_names = contents(Path("cohort")).keys()
    assert main(["detect", *arguments.split()]) == 0

    assert get_patient_codes(output_directory) == codes | {THIRD: codes[FIRST]} and codes["volume"] == "P-0042"
    assert read_corrections(output_directory) == corrections
    assert contents(Path(output_directory)).keys() >= file_names
    assert {row["status"] for row in rows(Path(output_directory, "scans.csv"))} == {"ok"}
    assert_first_visit_is_corrected(output_directory)
    assert {finding.review for finding in load_result(output_directory, SECOND).findings} == {"accepted"}
    assert load_result(output_directory, "volume").date == "2022-06-01"
    grown = nearest(load_result(output_directory, THIRD).findings, SITES["right_upper"])
    assert [sighting.seriesuid for sighting in grown.history] == [FIRST, SECOND, THIRD] and grown.lung_rads == "4B"


@pytest.mark.parametrize("output_directory", ["cohort", "plain"])
def test_correct_and_undo_continue_the_stored_log(stub_networks, output_directory):
    codes, stored_log = get_patient_codes(output_directory), read_corrections(output_directory)[FIRST].log
    apply_correction(output_directory, FIRST, "reject", "right_upper")
    assert len(load_result(output_directory, FIRST).rejected) == 2
    apply_correction(output_directory, FIRST, "undo")
    assert_first_visit_is_corrected(output_directory)

    apply_correction(output_directory, FIRST, "undo", "left_upper")  # This step was stored by the release.
    result = load_result(output_directory, FIRST)
    assert not result.rejected and nearest(result.findings, SITES["left_lower"]).size_mm == 13
    assert read_corrections(output_directory)[FIRST].log[: len(stored_log)] == stored_log
    assert get_patient_codes(output_directory) == codes


def test_a_plain_directory_keeps_its_scans_when_another_is_added(stub_networks):
    before = contents(Path("plain", FIRST))
    assert main(["detect", "scans/2022", "-o", "plain", "--outputs", "tables,markups"]) == 0
    assert get_patient_codes("plain").keys() == {FIRST, SECOND, "volume"}
    assert contents(Path("plain", FIRST)) == before


def test_a_stored_result_counts_as_a_prior_after_its_images_are_deleted(stub_networks):
    for year in ("2021", "2022"):
        shutil.rmtree(Path("scans", year))
    stored = [load_result("cohort", scan_id) for scan_id in (FIRST, SECOND)]
    assert main(["detect", "scans/2023", "-o", "cohort"]) == 0
    assert [load_result("cohort", scan_id) for scan_id in (FIRST, SECOND)] == stored
    assert get_patient_codes("cohort").keys() == {FIRST, SECOND, THIRD, "volume"}
    assert load_result("cohort", THIRD).lung_rads == "4B"


def test_the_shipped_networks_continue_a_stored_cohort():
    codes = get_patient_codes("cohort")
    assert main(["detect", "scans/2023", "-o", "cohort"]) == 0
    assert get_patient_codes("cohort") == codes | {THIRD: codes[FIRST]}
    assert_first_visit_is_corrected("cohort")
    assert nearest(load_result("cohort", THIRD).findings, SITES["right_upper"]).lung_rads == "4B"


def test_stored_int8_ranges_apply_to_the_weights_that_they_were_measured_on(release_at):
    bundles = shutil.copytree(release_at(COMMIT) / "bundles", Path("bundles"))
    shutil.copy("int8_ranges.json", bundles / "lung_nodule_pipeline" / "models")
    assert read_json(Path("int8_ranges.json"))["format_version"] == 1
    detector, stored = Detector(bundles=bundles, device="cpu"), load_result("plain", "volume")
    result = detector.detect("scans/volume.nii")
    assert result.weights == stored.weights
    assert (result.weights["detector"] in detector.pipeline.runtime.ranges) == int8.is_supported()
    actual, expected = (nearest(one.findings, SITES["right_lower"]) for one in (result, stored))
    assert actual.probability == pytest.approx(expected.probability, abs=0.01)
    assert actual.size_mm == pytest.approx(expected.size_mm, abs=0.5)
