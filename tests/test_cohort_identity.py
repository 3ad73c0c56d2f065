"""Which scans a cohort treats as one patient's visits, and which series of a study it follows."""

import random
from pathlib import Path

import pytest
import torch
from stub_networks import get_series_uid, make_chest, write_visit
from support import contents, table, visit, write_series
from test_output_state import FIRST, GROWN, OUT, SECOND, SMALL, apply_correction, run_detect
from test_output_state import working_directory as working_directory

from data_prep.annotations.patients import Patients
from data_prep.geometry import Grid
from data_prep.reading.identity import Identity
from data_prep.volume import Volume
from nodule_cad.cli import main
from nodule_cad.engines.patient_ids import assign_patients
from nodule_cad.store.register import Entry, Register

pytestmark = [pytest.mark.screening, pytest.mark.usefixtures("stub_networks")]
PERSON = {"PatientID": "P-0042", "IssuerOfPatientID": "A", "PatientSex": "F"}


def write_visits(first_tags, second_tags):
    write_visit(Path("in/2021"), SMALL, year=2021, **PERSON | first_tags)
    write_visit(Path("in/2022"), GROWN, year=2022, **PERSON | second_tags)


@pytest.mark.parametrize(
    ("tags", "expected_warning"),
    [
        ({"PatientID": "p-0042"}, None),
        ({"IssuerOfPatientID": "B"}, None),
        ({"PatientBirthDate": "19000101", "PatientSex": "O"}, None),
        ({"PatientBirthDate": "19600405"}, "another birth date or sex"),
        ({"PatientSex": "M"}, "another birth date or sex"),
        ({"PatientID": "p-0042", "PatientBirthDate": ""}, "similar PatientID"),
        ({"IssuerOfPatientID": "B", "PatientSex": ""}, "similar PatientID"),
    ],
    ids=str,
)
def test_birth_date_and_sex_decide_whether_two_scans_are_of_one_patient(tags, expected_warning):
    write_visits({}, tags)
    run_detect("in/2022 --follow-up")
    scans = run_detect("in/2021")
    if expected_warning:
        assert scans[FIRST]["patient"] != scans[SECOND]["patient"] and scans[SECOND]["lung_rads"] == "4A"
        assert all(expected_warning in row["message"] for row in scans.values())
    else:
        assert [(row["patient"], row["message"]) for row in scans.values()] == [("P-0042", "")] * 2
        assert scans[SECOND]["lung_rads"] == "4B"
    assert not [name for name, content in contents(OUT).items() if b"19510203" in content or b"1951-02" in content]


def test_table_row_of_one_scan_does_not_pass_to_a_namesake():
    write_visits({}, {"PatientSex": "M"})
    table(Path("p.csv"), "seriesuid,patient", f"{FIRST},Ann")
    scans = run_detect("in --follow-up --patients p.csv")
    assert scans[FIRST]["patient"] == "Ann" != scans[SECOND]["patient"]
    table(Path("p.csv"), "seriesuid,patient", f"{FIRST},Ann", f"{SECOND},Ann")
    row = run_detect("in")[SECOND]
    assert row["lung_rads"] == "4B" and "assigns it to the same patient" in row["message"]


@pytest.mark.parametrize(
    ("tags", "expected_status"), [({"PatientID": "p-0042"}, 0), ({"PatientBirthDate": "19600405"}, 1)], ids=str
)
def test_prior_is_checked_by_birth_date_and_sex(tags, expected_status):
    write_visits(tags, {})
    assert main(["detect", "in/2022", "--prior", "in/2021", "--outputs", "tables", "-o", "out"]) == expected_status


@pytest.mark.parametrize("seed", range(3))
def test_patient_assignment_ignores_order_and_never_merges_contradicting_scans(seed, tmp_path):
    (tmp_path / ".nodule-cad").mkdir()
    generator, register = random.Random(seed), Register(tmp_path)
    choices = (("P-1", "p1", "P-2", ""), ("", "A", "B"), ("1.2",), ("",), ("", "x", "y"), ("", "F", "M"))
    blank = {"path": "", "shown": "", "fingerprint": "", "named_by_uid": True, "refusal": None}
    for _ in range(200):
        entries = [Entry(id=str(n), identity=Identity(*map(generator.choice, choices)), **blank) for n in range(6)]
        assigned = assign_patients(entries, Patients(None), register, header_ids=False)
        assert assign_patients(entries[::-1], Patients(None), register, header_ids=False) == assigned[::-1]
        for first, second in ((first, second) for first in assigned for second in assigned):
            is_contradicted = first.identity.demographics.contradicts(second.identity.demographics)
            if first.patient == second.patient:
                assert not is_contradicted
            elif {first.identity.patient_id, second.identity.patient_id} <= {"P-1", "p1"} and not is_contradicted:
                assert first.warnings or second.warnings


@pytest.mark.parametrize("study_date", ["00010101", "18991230", "19000101", "19700101", "99991231"])
def test_placeholder_date_is_no_date(study_date):
    write_visit(Path("in/a"), GROWN, year=2021, StudyDate=study_date)
    write_visit(Path("in/b"), GROWN, year=2022)
    scans = run_detect("in --follow-up")
    assert [(row["date"], row["lung_rads"]) for row in scans.values()] == [("", "4A"), ("2022-03-01", "4A")]
    assert "no date" in scans[FIRST]["message"]


def get_primary_ids(scans):
    return {scan_id for scan_id, row in scans.items() if row["primary"] == "true"}


@pytest.mark.parametrize("study_uid", ["1.2.2021", "1.2.999"], ids=["same_study", "same_day"])
def test_reviewed_partial_series_does_not_become_the_primary(study_uid):
    partial = make_chest(SMALL).crop((slice(22, None), slice(None), slice(None)))
    write_series(visit(partial, 2021, 1, StudyInstanceUID=study_uid), Path("in/partial"))
    run_detect("in --follow-up")
    apply_correction("1.2.2021.1", "reviewed")
    write_series(visit(make_chest(SMALL), 2021, 2), Path("in/whole"))
    scans = run_detect("in")
    assert get_primary_ids(scans) == {"1.2.2021.2"}
    assert (OUT / "1.2.2021.1/findings.json").exists() == (scans["1.2.2021.1"]["status"] == "ok")
    assert (OUT / "1.2.2021.1/corrections.json").exists()


@pytest.mark.parametrize(
    "tags", [{}, {"SeriesDescription": "CHEST EXP", "ConvolutionKernel": "A"}], ids=["by_volume", "by_description"]
)
def test_inspiratory_series_is_the_primary(tags):
    inspiration = make_chest()
    grid = inspiration.grid
    stretched = Grid.axial(grid.shape, grid.lps_from_kji([0, 0, 0]) / (1, 1, 0.85), grid.spacing_kji_mm / (0.85, 1, 1))
    expiration = torch.maximum(inspiration.resample(stretched, fill=0), torch.tensor(-1024))
    write_series(visit(Volume(expiration.short(), grid), 2021, 1, **{"ConvolutionKernel": "B"} | tags), Path("in/a"))
    write_series(visit(inspiration, 2021, 2, ConvolutionKernel="B"), Path("in/b"))
    assert get_primary_ids(run_detect("in --follow-up")) == {"1.2.2021.2"}


def test_prior_kernel_is_selected_even_if_the_prior_arrives_late():
    for year, series, kernel in ((2021, 1, "B70f"), (2022, 1, "B30f"), (2022, 2, "B70f"), (2023, 1, "B30f")):
        write_visit(Path(f"in/{year}/{kernel}"), SMALL, year=year, series=series, ConvolutionKernel=kernel)
    assert get_primary_ids(run_detect("in/2022 --follow-up")) == {SECOND}
    scans, sharp_id, last_id = run_detect("in"), get_series_uid(2022, series=2), get_series_uid(2023)
    assert get_primary_ids(scans) == {FIRST, sharp_id, last_id} and not (OUT / SECOND).exists()
    assert not scans[sharp_id]["message"] and "B30f and the prior's is B70f" in scans[last_id]["message"]
