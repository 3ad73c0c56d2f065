"""`nodule-cad pacs` against a mock PACS: after any history, the output equals that of a fresh run."""

import shutil
import time
from functools import cache

import numpy as np
import pydicom
import pytest
from mock_pacs import MockPacs, StoredInstance
from stub_networks import SITES, get_series_uid, make_visit
from support import rows, table, write_series
from test_dicom_results import get_predecessor_uids

from data_prep.files import read_json, write_json
from data_prep.reading import archive
from nodule_cad.cli import main
from nodule_cad.tools import pacs as pacs_module

pytestmark = [pytest.mark.screening, pytest.mark.usefixtures("module_stub_networks")]

PRIOR_STUDY, STUDY = "1.2.0.2021", "1.2.0.2022"
PRIOR_SERIES, SERIES = get_series_uid(2021), get_series_uid(2022)
TOKEN = "NODULE_CAD_PACS_TOKEN"


@pytest.fixture(autouse=True)
def disable_backoff(monkeypatch):
    monkeypatch.setattr(archive, "RETRIES", archive.RETRIES.new(backoff_factor=0))


@pytest.fixture
def pacs():
    with MockPacs() as server:
        yield server


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@cache
def get_visit(year, size_mm=9, **options):
    return list(map(StoredInstance, make_visit({"right_upper": size_mm} if size_mm else {}, year=year, **options)))


def make_head(year, series=1, **tags):
    """Return a series of soft tissue in air."""
    datasets = make_visit(year=year, series=series, **tags)[:12]
    for dataset in datasets:
        pixels = np.full((dataset.Rows, dataset.Columns), -1000, np.int16)
        pixels[15:-15, 20:-20] = 30 + np.random.default_rng(dataset.InstanceNumber).integers(-8, 8)
        dataset.PixelData = pixels.tobytes()
    return datasets


def run_pacs(pacs, output, *options):
    outputs = "tables,dicom" if "--send" in options else "tables"
    return main(["pacs", pacs.url, "--header-ids", "--outputs", outputs, *options, "-o", str(output)])


def watch_pacs(pacs, output, monkeypatch, steps, *options):
    """Run `--watch`, and call one of `steps` after each poll. Return its exit status, or None if it kept running."""

    class StopWatching(BaseException):
        pass

    class Clock:
        """Each poll takes one settle period."""

        seconds, remaining_steps = time.monotonic(), list(steps)

        def monotonic(self):
            return self.seconds

        def sleep(self, _):
            self.seconds += 60
            if not self.remaining_steps:
                raise StopWatching
            if step := self.remaining_steps.pop(0):
                step()

    with monkeypatch.context() as patch:
        patch.setattr(pacs_module, "time", Clock())
        try:
            return run_pacs(pacs, output, "--watch", *options)
        except StopWatching:
            return None


def read_column(output, name, file_name="scans.csv"):
    return [row[name] for row in rows(output / file_name)]


def assert_equals_fresh_run(pacs, output, *options):
    fresh_output = output.with_name("fresh")
    assert run_pacs(pacs, fresh_output, *options) == 0
    for name in ("scans.csv", "findings.csv"):
        actual, expected = ([row | {"seconds": ""} for row in rows(path / name)] for path in (output, fresh_output))
        assert actual == expected
    assert sorted(path.parent.name for path in output.glob("*/findings.json")) == sorted(
        path.parent.name for path in fresh_output.glob("*/findings.json")
    )
    shutil.rmtree(fresh_output)


def assert_results_stored(pacs, output):
    paths = list(output.glob("*/s*.dcm"))
    assert paths and all(pacs.get_instances(pydicom.dcmread(path).SOPInstanceUID) for path in paths)


def replace_with_new_uids(pacs, **tags):
    """Modify the prior as Orthanc does."""
    uids = {"StudyInstanceUID": "1.3.7", "SeriesInstanceUID": "1.3.7.1"}
    pacs.delete_instances(PRIOR_STUDY)
    pacs.add_instances(get_visit(2021, 6, **uids, **tags))


def replace_instances(pacs):
    datasets = make_visit({"right_upper": 12}, year=2021)
    for dataset in datasets:
        dataset.SOPInstanceUID += ".2"
    pacs.replace_series(PRIOR_SERIES, datasets)


CHANGES = {
    "patient id": lambda pacs: pacs.edit_instances(PRIOR_STUDY, PatientID="other"),
    "patient id in the database only": lambda pacs: pacs.study_overrides.update({PRIOR_STUDY: {"PatientID": "other"}}),
    "patient id with new uids": lambda pacs: replace_with_new_uids(pacs, PatientID="other"),
    "date": lambda pacs: pacs.edit_instances(PRIOR_STUDY, StudyDate="20230301"),
    "date in the database only": lambda pacs: pacs.study_overrides.update({PRIOR_STUDY: {"StudyDate": "20230301"}}),
    "series with equal count": lambda pacs: pacs.replace_series(PRIOR_SERIES, get_visit(2021, 12, series=2)),
    "instances with equal count": replace_instances,
    "merged study": lambda pacs: pacs.edit_instances(PRIOR_STUDY, StudyInstanceUID="1.3.7", StudyDate="20230301"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_prior_gives_the_result_of_a_fresh_run(pacs, output, change):
    pacs.add_instances([*get_visit(2021, 6), *get_visit(2022)])
    assert run_pacs(pacs, output) == 0 and read_column(output, "change", "findings.csv") == ["", "growing"]
    CHANGES[change](pacs)
    assert run_pacs(pacs, output) == 0 and "growing" not in read_column(output, "change", "findings.csv")
    assert_equals_fresh_run(pacs, output)


@pytest.mark.parametrize("has_new_uids", [False, True])
def test_corrections_follow_a_modified_study(pacs, output, tmp_path, has_new_uids):
    pacs.add_instances(get_visit(2021, 6))
    assert run_pacs(pacs, output) == 0
    row = f"{PRIOR_SERIES},reject,{str(SITES['right_upper'])[1:-1]}"
    assert main(["correct", str(output), table(tmp_path / "c.csv", "seriesuid,action,coordX,coordY,coordZ", row)]) == 0
    if has_new_uids:
        replace_with_new_uids(pacs, StudyDate="20210401")
    else:
        pacs.edit_instances(PRIOR_STUDY, PatientID="other")
    assert run_pacs(pacs, output) == 0 and read_column(output, "lung_rads") == ["1"]


@pytest.mark.parametrize("in_database_only", [False, True])
def test_send_does_not_recreate_the_old_patient(pacs, output, in_database_only):
    pacs.add_instances(get_visit(2022))
    assert run_pacs(pacs, output, "--send") == 0
    (old_report,) = pacs.get_instances(modality="SR")
    corrected = {"PatientID": "other", "PatientName": "Other^Name"}
    if in_database_only:
        pacs.study_overrides[STUDY] = corrected
    else:
        pacs.edit_instances(STUDY, **corrected)
    assert run_pacs(pacs, output, "--send") == 0
    _, report = pacs.get_instances(modality="SR")
    assert (report.PatientID, report.PatientName) == ("other", "Other^Name")
    assert get_predecessor_uids(report) == [old_report.SOPInstanceUID]


def test_unsent_result_outside_the_filter_is_verified_before_it_is_sent(pacs, output):
    pacs.add_instances([*get_visit(2021), *get_visit(2021, patient=1), *get_visit(2022, patient=2)])
    assert run_pacs(pacs, output, "--outputs", "tables,dicom") == 0
    pacs.edit_instances(PRIOR_STUDY, PatientID="other")
    pacs.delete_instances("1.2.1.2021")
    assert run_pacs(pacs, output, "--since", "2022-01-01", "--send") == 0
    assert sorted(report.PatientID for report in pacs.get_instances(modality="SR")) == ["other", "patient-2-id"]


def test_date_of_images_overrides_a_match_that_repeats_an_older_result(pacs, output):
    pacs.add_instances(get_visit(2022))
    assert run_pacs(pacs, output, "--send") == 0
    pacs.edit_instances(SERIES, StudyDate="20220401")
    assert run_pacs(pacs, output, "--send") == 0 and read_column(output, "date") == ["2022-04-01"]


def test_result_of_a_replacement_series_names_the_sent_result_as_predecessor(pacs, output):
    pacs.add_instances(get_visit(2022))
    assert run_pacs(pacs, output, "--send") == 0
    pacs.replace_series(SERIES, get_visit(2022, 12, series=2))
    assert run_pacs(pacs, output, "--send") == 0
    old_report, report = pacs.get_instances(modality="SR")
    assert get_predecessor_uids(report) == [old_report.SOPInstanceUID]


@pytest.mark.parametrize("option", [("--since", "2022-01-01"), ("--study", STUDY)])
def test_late_or_reassigned_prior_outside_the_filter_is_applied(pacs, output, option):
    pacs.add_instances(get_visit(2022))
    assert run_pacs(pacs, output, *option) == 0
    pacs.add_instances([*get_visit(2021, 6), *get_visit(2021, patient=1)])
    assert run_pacs(pacs, output, *option) == 0 and read_column(output, "change", "findings.csv") == ["", "growing"]
    pacs.edit_instances(PRIOR_STUDY, PatientID="other")
    assert run_pacs(pacs, output, *option) == 0 and read_column(output, "change", "findings.csv") == ["", ""]


def test_watch_applies_table_edits_late_priors_and_replaced_series(pacs, output, tmp_path, monkeypatch):
    patients = table(tmp_path / "patients.csv", "seriesuid,patient", f"{SERIES},first")
    options = ("--patients", patients, "--since", "2022-01-01")

    def edit_table():
        assert read_column(output, "patient") == ["first"]
        table(tmp_path / "patients.csv", "seriesuid,patient", f"{SERIES},second")

    def add_prior():
        assert read_column(output, "patient") == ["second"]
        pacs.add_instances(get_visit(2021, 6))

    def replace_prior():
        assert read_column(output, "change", "findings.csv") == ["", "growing"]
        pacs.replace_series(PRIOR_SERIES, get_visit(2021, 12, series=2))

    pacs.add_instances(get_visit(2022))
    steps = [None, edit_table, add_prior, None, replace_prior, None]
    assert watch_pacs(pacs, output, monkeypatch, steps, *options) is None
    assert read_column(output, "change", "findings.csv") == ["", "shrinking"]
    assert_equals_fresh_run(pacs, output, *options)


def test_watch_waits_until_a_study_stops_changing(pacs, output, monkeypatch):
    datasets = get_visit(2022)
    steps = [lambda start=start: pacs.add_instances(datasets[start : start + 20]) for start in range(0, 80, 20)]
    assert watch_pacs(pacs, output, monkeypatch, [*steps, None]) is None
    assert len(pacs.get_requests("retrieve")) == 1 and read_column(output, "lung_rads") == ["4A"]


def test_idle_poll_has_bounded_cost_and_audits_every_study_in_rotation(pacs, output, monkeypatch):
    for patient in range(20):
        pacs.add_instances(get_visit(2022)[:1])
        uids = {"StudyInstanceUID": f"1.3.{patient}", "SeriesInstanceUID": f"1.4.{patient}"}
        pacs.edit_instances(STUDY, PatientID=f"id{patient}", SOPInstanceUID=f"1.5.{patient}", **uids)
    run_pacs(pacs, output)
    pacs.requests.clear()
    assert watch_pacs(pacs, output, monkeypatch, [None] * 4) is None
    assert len(pacs.requests) == 5 * (2 + 4) and len({request.path for request in pacs.get_requests("series")}) == 20


def test_stored_results_cause_no_download_and_are_restored_after_deletion(pacs, output):
    pacs.add_instances(get_visit(2022))
    assert run_pacs(pacs, output, "--send") == 0
    pacs.requests.clear()
    modification_time = (output / "scans.csv").stat().st_mtime_ns
    assert run_pacs(pacs, output, "--send") == 0 and not pacs.get_requests("store") and len(pacs.requests) <= 5
    pacs.delete_instances(modality="SR")
    assert run_pacs(pacs, output, "--send") == 0 and not pacs.get_requests("retrieve")
    assert (output / "scans.csv").stat().st_mtime_ns == modification_time
    assert_results_stored(pacs, output)


@pytest.mark.parametrize("modality", [None, "CT"])
def test_deleted_prior_stays_listed_and_keeps_later_exam_open(pacs, output, modality):
    pacs.add_instances(get_visit(2021, 18))
    assert run_pacs(pacs, output, "--send") == 0
    pacs.delete_instances(PRIOR_STUDY, modality)
    pacs.add_instances(get_visit(2022, 0))
    assert run_pacs(pacs, output, "--send") == 0
    assert read_column(output, "status") == ["ok", "ok"] and read_column(output, "lung_rads") == ["4B", "4B"]
    assert len(pacs.get_requests("store")) == 2
    pacs.add_instances(get_visit(2021, 18))
    assert run_pacs(pacs, output) == 0
    assert_equals_fresh_run(pacs, output)


def test_deleted_study_leaves_the_index_when_its_result_directory_is_removed(pacs, output):
    pacs.add_instances([*get_visit(2021, 6), *get_visit(2022), *make_head(2020)])
    assert run_pacs(pacs, output) == 0
    pacs.delete_instances(PRIOR_STUDY)
    pacs.delete_instances("1.2.0.2020")
    assert run_pacs(pacs, output) == 0 and read_column(output, "seriesuid") == [PRIOR_SERIES, SERIES]
    shutil.rmtree(output / PRIOR_SERIES)
    assert run_pacs(pacs, output) == 0
    assert_equals_fresh_run(pacs, output)


@pytest.mark.parametrize(("slice_step", "expected_category"), [(1, "1"), (2, "4A")])
def test_deleted_primary_is_replaced_only_by_an_equivalent_series(pacs, output, slice_step, expected_category):
    pacs.add_instances(get_visit(2022))
    assert run_pacs(pacs, output) == 0
    pacs.add_instances(get_visit(2022, 0, series=2, SliceThickness=2.5 * slice_step)[::slice_step])
    assert run_pacs(pacs, output) == 0 and read_column(output, "lung_rads") == ["4A", ""]
    pacs.delete_instances(SERIES)
    assert run_pacs(pacs, output) == 0 and read_column(output, "lung_rads")[0] == expected_category


def test_deleted_series_of_another_server_leaves_when_its_result_directory_is_removed(pacs, output):
    pacs.add_instances(get_visit(2021, 6))
    assert run_pacs(pacs, output) == 0
    pacs.delete_instances()
    shutil.rmtree(output / PRIOR_SERIES)
    with MockPacs() as other_pacs:
        other_pacs.add_instances(get_visit(2022))
        assert run_pacs(other_pacs, output) == 0
        assert_equals_fresh_run(other_pacs, output)


def test_records_of_version_0_1_are_migrated(pacs, output):
    """That version stored one hash for each study, addresses without digests, and no list of sent documents."""
    pacs.add_instances([*get_visit(2021, 6), *get_visit(2021, patient=1)])
    assert run_pacs(pacs, output, "--send") == 0
    private_directory = output / ".nodule-cad"
    shutil.rmtree(private_directory / "sent_documents")
    for path in private_directory.glob("studies/*.json"):
        write_json(path, dict.fromkeys(read_json(path), "0123456789abcdef"))
    for path in private_directory.glob("addresses/*.json"):
        write_json(path, {name: read_json(path)[name] for name in ("archive", "study", "series", "count")})
    (old_report,) = pacs.get_instances(PRIOR_STUDY, "SR")
    pacs.replace_series(PRIOR_SERIES, get_visit(2021, 12, series=2))
    pacs.delete_instances("1.2.1.2021", "SR")  # As after a STOW that was recorded without proof.
    assert run_pacs(pacs, output, "--send") == 0
    assert get_predecessor_uids(pacs.get_instances(PRIOR_STUDY, "SR")[1]) == [old_report.SOPInstanceUID]
    assert_results_stored(pacs, output)


@pytest.mark.parametrize("fault", ["wado_outage", "not_found", "empty_series_list"])
def test_outage_of_a_prior_is_not_treated_as_deletion(pacs, output, fault):
    pacs.add_instances(get_visit(2021, 6))
    assert run_pacs(pacs, output) == 0
    pacs.add_instances(get_visit(2022))
    pacs.inject_fault(fault, uid=PRIOR_STUDY)
    assert run_pacs(pacs, output) == 1 and read_column(output, "status") in (["ok"], ["ok", "failed"])
    pacs.clear_faults()
    assert run_pacs(pacs, output) == 0 and read_column(output, "change", "findings.csv") == ["", "growing"]


@pytest.mark.parametrize("description", ["TC TÓRAX Y ABDOMEN", "CT C/A/P", "PET/CT SKULL BASE TO MID THIGH", "CT HEAD"])
def test_description_never_excludes_a_chest(pacs, output, description):
    tags = dict.fromkeys(("StudyDescription", "SeriesDescription", "ProtocolName"), description)
    pacs.add_instances(get_visit(2022, SpecificCharacterSet="ISO_IR 192", BodyPartExamined="ABDOMEN", **tags))
    assert run_pacs(pacs, output) == 0 and read_column(output, "lung_rads") == ["4A"]


def test_series_without_lungs_is_skipped_and_downloaded_once(pacs, output):
    irregular_head = make_head(2019)
    del irregular_head[5]
    pacs.add_instances([*get_visit(2021, 6), *make_head(2021, series=2), *make_head(2020), *irregular_head])
    assert run_pacs(pacs, output) == 0
    assert sorted(read_column(output, "status")) == ["ok", "skipped", "skipped", "skipped"]
    pacs.add_instances(make_head(2018, patient=1))
    assert run_pacs(pacs, output) == 0
    pacs.add_instances(get_visit(2022))
    pacs.requests.clear()
    assert run_pacs(pacs, output) == 0 and read_column(output, "change", "findings.csv") == ["", "growing"]
    assert {request.path.split("/")[-1] for request in pacs.get_requests("retrieve")} == {PRIOR_SERIES, SERIES}
    assert [row["message"] for row in rows(output / "scans.csv") if row["status"] == "ok"] == ["", ""]


def test_chest_with_missing_slices_is_refused_not_skipped(pacs, output):
    pacs.add_instances(get_visit(2022)[:20] + get_visit(2022)[30:])
    assert run_pacs(pacs, output) == 1 and read_column(output, "status") == ["refused"]


def test_stow_is_recorded_only_if_the_response_lists_both_instances(pacs, output, capsys):
    pacs.add_instances(get_visit(2022))
    for fault in ("login_page", "empty_response", "conflict", "outage", "forbidden", "partial", "unlisted"):
        pacs.inject_fault(f"stow_{fault}")
        assert run_pacs(pacs, output, "--send") == 1 and not pacs.get_instances(modality="SR"), fault
        assert "PACS" in capsys.readouterr().err
        pacs.clear_faults()
    assert run_pacs(pacs, output, "--send") == 0
    assert_results_stored(pacs, output)


@pytest.mark.parametrize("fault", ["empty_series_list", "truncated_download", "truncated_instance"])
def test_incomplete_response_is_retried_by_the_next_run(pacs, output, fault):
    pacs.add_instances(get_visit(2022))
    pacs.inject_fault(fault)
    assert run_pacs(pacs, output) == 1
    pacs.clear_faults()
    assert run_pacs(pacs, output) == 0 and read_column(output, "status") == ["ok"]


@pytest.mark.parametrize("vendor", ["azure", "dcm4chee", "aws"])
def test_vendor_gives_follow_up_and_accepts_duplicate_results(vendor, output):
    with MockPacs(vendor=vendor, max_page_size=40, stow_content_type="application/dicom+json; charset=utf-8") as pacs:
        pacs.add_instances([*get_visit(2021, 6, PatientName="Maiden^Name"), *get_visit(2022)])
        for directory in (output, output.with_name("second")):
            assert run_pacs(pacs, directory, "--send") == 0 and len(pacs.get_instances(modality="SR")) == 2
            assert read_column(directory, "change", "findings.csv") == ["", "growing"]
        pacs.requests.clear()
        assert run_pacs(pacs, output, "--send") == 0 and not pacs.get_requests("retrieve") + pacs.get_requests("store")


@pytest.mark.parametrize("fault", [None, "login_page", "wado_unauthorized", "stow_forbidden"])
def test_expired_token_ends_watch_with_an_error(pacs, output, monkeypatch, capsys, fault):
    def expire_token():
        pacs.add_instances(get_visit(2022))
        if fault:
            pacs.inject_fault(fault)
        else:
            pacs.authorization = "Bearer renewed"

    pacs.authorization = "Bearer secret"
    monkeypatch.setenv(TOKEN, "secret")
    assert watch_pacs(pacs, output, monkeypatch, [expire_token, None, None], "--send") == 1
    assert ("login page" if fault == "login_page" else "denies access") in capsys.readouterr().err


def test_watch_survives_an_outage(pacs, output, monkeypatch):
    pacs.add_instances(get_visit(2022))
    pacs.inject_fault("outage")
    assert watch_pacs(pacs, output, monkeypatch, [None, pacs.clear_faults, None]) is None
    assert read_column(output, "status") == ["ok"]


@pytest.mark.parametrize("variables", [(TOKEN,), ("NODULE_CAD_PACS_USER", "NODULE_CAD_PACS_PASSWORD")])
def test_credentials_are_sent_only_to_their_own_pacs(pacs, output, tmp_path, monkeypatch, variables):
    def set_credentials(secret, suffix=""):
        for name in variables:
            monkeypatch.setenv(name + suffix, secret)

    pacs.add_instances(get_visit(2021, 6))
    set_credentials("secret-a")
    assert run_pacs(pacs, output) == 0
    pacs.authorization = pacs.requests[0].authorization
    correct = ["correct", str(output), table(tmp_path / "c.csv", "seriesuid,action", f"{PRIOR_SERIES},reviewed")]
    detect = [
        "detect",
        str(write_series(make_visit(year=2023), tmp_path / "in")),
        "--outputs",
        "tables",
        "-o",
        str(output),
    ]
    with MockPacs() as other_pacs:
        other_pacs.add_instances(get_visit(2022))
        set_credentials("secret-b")
        for run_command in (lambda: run_pacs(other_pacs, output), lambda: main(detect), lambda: main(correct)):
            pacs.requests.clear()
            assert run_command() == 1 and {request.authorization for request in pacs.requests} == {None}
        set_credentials("secret-a", suffix="_A")
        monkeypatch.setenv("NODULE_CAD_PACS_URL_A", pacs.url)
        assert run_pacs(other_pacs, output) == 0 and read_column(output, "status") == ["ok"] * 3
        monkeypatch.delenv("NODULE_CAD_PACS_URL_A")
        set_credentials("secret-a")
        assert main(correct) == 0
        assert pacs.authorization not in {request.authorization for request in other_pacs.requests}
    assert not [path for path in output.rglob("*.json") if "secret-" in path.read_text()]


def test_empty_study_list_is_an_error_even_if_the_run_updates_stored_results(pacs, output, tmp_path, capsys):
    pacs.add_instances(get_visit(2022))
    assert run_pacs(pacs, output) == 0
    pacs.delete_instances(STUDY)
    patients = table(tmp_path / "patients.csv", "seriesuid,patient", f"{SERIES},renamed")
    assert run_pacs(pacs, output, "--patients", patients) == 1
    assert "No CT study was found" in capsys.readouterr().err
    assert read_column(output, "patient") == ["renamed"]
