"""Synonyms, ambiguous columns and unused input in user-supplied tables."""

import json

import pytest
from support import HEADER, table

from data_prep.annotations.columns import OUTPUT_COLUMNS, normalize_name
from data_prep.annotations.patients import Patients
from data_prep.annotations.tables import Sphere, read_spheres, read_statuses
from data_prep.annotations.unused import format_lines
from data_prep.training_set.splits import Splits
from nodule_cad import InputError
from nodule_cad.cli import main
from nodule_cad.writers.tables import TABLES, write_tables

DETECTION_HEADER = "seriesuid,coordX,coordY,coordZ,probability"


def write_table(path, *lines):
    path.parent.mkdir(exist_ok=True)
    table(path, *lines)
    return path


@pytest.mark.parametrize(
    "header",
    [
        "SeriesInstanceUID,x,y,z,diameter,nodule type",
        "Scan ID,X (mm),Y (mm),Z (mm),Size (mm),Texture",
        "filename,center_x,center_y,center_z,size,consistency",
    ],
)
def test_annotation_synonyms_give_the_same_nodules(header, tmp_path, capsys):
    path = write_table(tmp_path / "a.csv", header, "a,1,2,3,6,Non-solid")
    assert read_spheres([path]) == {"a": [Sphere((1, 2, 3), 6, 1.0)]}
    assert capsys.readouterr().err == ""


def test_exact_names_take_precedence_and_unused_columns_are_reported_once(tmp_path, capsys):
    path = write_table(tmp_path / "a.csv", f"file,x,{HEADER},radius,empty", "f.nii,250,a,1,2,3,6,3,")
    assert read_spheres([path]) == read_spheres([path]) == {"a": [Sphere((1, 2, 3), 6)]}
    assert capsys.readouterr().err.count("unused columns: 'file', 'x', 'radius'.") == 1


@pytest.mark.parametrize(
    ("header", "row", "expected_error"),
    [
        (f"{HEADER},diameter", "a,1,2,3,6,7", "line 2: the columns 'diameter_mm' and 'diameter' both mean diameter_mm"),
        ("scan,file,x,y,z,diameter", "a,b,1,2,3,6", "'scan' and 'file' both mean seriesuid"),
        (f"{HEADER},radius", "a,1,2,3,,3", "'radius' is ambiguous"),
        ("seriesuid,x,y,z,diameter_cm", "a,1,2,3,0.6", "has no column diameter_mm"),
    ],
)
def test_ambiguous_columns_are_rejected(header, row, expected_error, tmp_path):
    with pytest.raises(InputError, match=expected_error):
        read_spheres([write_table(tmp_path / "a.csv", header, row)])


def test_split_and_scan_list_synonyms(tmp_path):
    path = write_table(tmp_path / "split.csv", "series_id,Subject,set", "a,p1,val")
    (splits := Splits()).read([path])
    assert (splits.patient_of_scan, splits.split_of_patient) == ({"a": "p1"}, {"p1": "dev"})
    assert read_statuses(path) == {"a": ""}
    assert list(read_statuses(write_table(tmp_path / "ids.csv", "a", "scan", "b"))) == ["a", "scan", "b"]


def test_patient_synonyms_and_unused_rows(tmp_path, capsys):
    lines = ("scan_id,patient_id,Study Date,Gender,smoker", "a,p1,2024-03-01,F,yes", "typo,p1,,,", ",p1,2023-01-01,,")
    patients = Patients(write_table(tmp_path / "p.csv", *lines, ",p2,,M,"))
    assert patients.about("a", None) == {"patient": "p1", "date": "2024-03-01", "is_female": True}
    patients.report_unmatched_rows()
    stderr = capsys.readouterr().err
    assert "unused columns: 'smoker'" in stderr
    assert "line 4: date is unused" in stderr
    assert "lines 3, 5: unused, because no scan" in stderr


def test_output_columns_are_not_reported(tmp_path, capsys):
    write_tables([], tmp_path, TABLES)
    for name in TABLES:
        assert set(map(normalize_name, (tmp_path / name).read_text().strip().split(","))) <= OUTPUT_COLUMNS
    path = write_table(tmp_path / "a.csv", f"{HEADER},probability,size_mm,lung_rads,mine", "a,1,2,3,6,0.9,7,3,x")
    assert read_spheres([path]) == {"a": [Sphere((1, 2, 3), 6)]}
    assert "unused columns: 'mine'." in capsys.readouterr().err


def test_line_numbers_are_formatted_as_ranges():
    assert (format_lines([7, 2, 4, 3]), format_lines([5])) == ("lines 2-4, 7", "line 5")


def test_froc_merges_disjoint_folds_and_rejects_shared_scans(tmp_path, capsys):
    annotations = write_table(tmp_path / "reference.csv", HEADER, "007,1,2,3,6", "008,1,2,3,6")
    for fold, scan_id in (("a", "007"), ("b", "008")):
        write_table(tmp_path / fold / "marks.csv", DETECTION_HEADER, f"{scan_id},1,2,3,0.9")
        write_table(tmp_path / fold / "scans.csv", "seriesuid,status", f"{scan_id},ok")
    write_table(tmp_path / "c" / "marks.csv", DETECTION_HEADER.replace("probability", "score"), "7,50,2,3,0.9")

    def run_froc(*folds):
        tables = [str(tmp_path / fold / "marks.csv") for fold in folds]
        return main(["froc", *tables, "--annotations", str(annotations), "--json"])

    assert run_froc("a", "b") == 0
    assert json.loads(capsys.readouterr().out)["true_positives"] == 2
    for folds in ("ac", "aa"):
        assert run_froc(*folds) == 1
        assert "both have marks for 007" in capsys.readouterr().err
