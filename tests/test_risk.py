"""The Brock model against sums worked by hand, what is known of a patient, and Fleischner's table."""

import math
from dataclasses import replace
from datetime import date

import pytest
from support import around_nodule, contents, read_json, rows, run_bundle, save, slices_of, table, write_series

from data_prep.annotations.patients import Patient, Patients
from data_prep.reading.discovery import read_scan
from nodule_cad import Change, Detector, Finding, InputError, Result
from nodule_cad.cli import main
from nodule_cad.clinical import fleischner
from nodule_cad.clinical.brock import with_risk
from nodule_cad.clinical.wording import sentence
from nodule_cad.store.layout import PIPELINE

MAN = Patient(age=62, is_female=False, family_history=False, emphysema=False)


def nodule(size, texture="solid", solid=None, **fields):
    sizes = dict.fromkeys(("diameter_mm", "long_axis_mm", "short_axis_mm", "size_mm"), size)
    rest = {"center_lps_mm": (0, 0, 0), "probability": 1, "number": 1, "volume_mm3": 1, "mean_hu": 0, "slice_number": 7}
    rest |= {"calcified": False, "side": "right", "pleura_distance_mm": 9, "lobe": "RLL", "spiculated": False}
    solid_mm = {"solid": size, "part-solid": solid, "ground-glass": 0}[texture]
    return Finding(**{**sizes, **rest, "texture": texture, "solid_mm": solid_mm, **fields})


def since(status, days=365, **fields):
    return Change(status=status, days=days, prior_center_lps_mm=(0, 0, 0), **fields)


def risk(finding, patient=MAN, count=1, all_seen=True):
    return with_risk(finding, [finding] * count, patient, all_seen=all_seen)


@pytest.mark.parametrize(
    ("finding", "patient", "count", "total"),
    [
        (nodule(4), MAN, 4, -6.7892),  # Every other term is 0.
        (nodule(10), MAN, 1, -6.7892 + 3.12967 + 0.2472),
        (nodule(10, lobe="RML", short_axis_mm=6, size_mm=8), MAN, 1, -3.41233),
        (nodule(9, lobe="RUL", spiculated=True), Patient(68, True, False, True), 2, -1.28644),
        (nodule(16, "part-solid", 5, lobe="LUL"), Patient(55, False, True, False), 6, -1.56617),
        (nodule(25, "ground-glass"), Patient(75, True, False, False), 1, -0.58637),
    ],
)
def test_brock_gives_the_sums_worked_by_hand(finding, patient, count, total):
    found = risk(finding, patient, count)
    assert (found.brock_low, found.brock_high) == pytest.approx([1 / (1 + math.exp(-total))] * 2, rel=1e-3)
    assert not found.brock_note


@pytest.mark.parametrize(
    ("changed", "patient", "name", "values"),
    [
        ({}, {"is_female": None}, "sex", [{"is_female": True}, {"is_female": False}]),
        ({}, {"age": None}, "age", [{"age": 18}, {"age": 100}]),
        ({}, {"emphysema": None}, "emphysema", [{"emphysema": True}, {"emphysema": False}]),
        ({}, {"family_history": None}, "family history", [{"family_history": True}, {"family_history": False}]),
        ({"other_lobe": "RUL"}, {}, "the lobe", [{"lobe": "RUL"}, {"lobe": "RLL"}]),
        ({"lobe": None}, {}, "the lobe", [{"lobe": "LUL"}, {"lobe": "RML"}]),
        ({"spiculated": None}, {}, "spiculation", [{"spiculated": True}, {"spiculated": False}]),
    ],
)
def test_the_range_spans_what_is_unknown_and_names_it(changed, patient, name, values):
    found = risk(nodule(9, **changed), replace(MAN, **patient))
    ends = sorted((risk(nodule(9), replace(MAN, **v)) if patient else risk(nodule(9, **v))).brock_low for v in values)
    assert [found.brock_low, found.brock_high] == ends and found.brock_note.endswith(f"unknown: {name}.")


def test_unsearched_lung_may_hold_more_nodules():
    whole, part = risk(nodule(9)), risk(nodule(9), all_seen=False)
    assert part.brock_low < part.brock_high == whole.brock_high and "number of nodules" in part.brock_note


@pytest.mark.parametrize(
    ("finding", "age", "reason"),
    [
        (nodule(9, calcified=True), 62, "calcified"),
        (nodule(30.1), 62, "mass"),
        (nodule(9, change=since("growing")), 62, "first scans"),
        (nodule(9), 12, "age"),
    ],
)
def test_no_risk_is_given_for_what_the_model_does_not_cover(finding, age, reason):
    found = risk(finding, replace(MAN, age=age))
    assert (found.brock_low, found.brock_high) == (None, None) and reason in found.brock_note


def test_a_finding_reads_as_a_radiologists_sentence():
    found = risk(nodule(9, lobe="RUL", spiculated=True, lung_rads="4A"), Patient(68, True, False, True), 2)
    expected = "9.0 mm spiculated solid nodule in the right upper lobe, slice 7, Brock risk 22%, Lung-RADS 4A."
    assert sentence(found, rated=True) == expected


GLASS, PART = "ground-glass", "part-solid"


@pytest.mark.parametrize(
    ("findings", "advice"),
    [
        ([], "No follow-up. Only the lungs"),
        ([nodule(5.4)], "No follow-up at low risk"),
        ([nodule(5.5)], "CT in 6 to 12 months, then at 18 to 24"),
        ([nodule(8.4)], "CT in 6 to 12 months, then at 18 to 24"),
        ([nodule(8.5)], "CT in 3 months, PET/CT"),
        ([nodule(4), nodule(5)], "No follow-up at low risk"),
        ([nodule(4), nodule(7)], "CT in 3 to 6 months, then at 18 to 24"),
        ([nodule(4), nodule(12)], "CT in 3 months, PET/CT"),
        ([nodule(7), nodule(12, calcified=True)], "CT in 6 to 12 months"),
        ([nodule(5, GLASS)], "No follow-up."),
        ([nodule(20, GLASS)], "CT in 6 to 12 months, then every 2 years"),
        ([nodule(5, PART, 3)], "No follow-up."),
        ([nodule(12, PART, 4)], "CT in 3 to 6 months, then yearly"),
        ([nodule(12, PART, 7)], "CT in 3 to 6 months, and diagnostic work-up if"),
        ([nodule(20, PART, 12)], "PET/CT, biopsy or resection"),
        ([nodule(4, GLASS), nodule(5, PART, 3)], "CT in 3 to 6 months; if they are stable"),
        ([nodule(4, GLASS), nodule(9, GLASS)], "CT in 3 to 6 months, then as the most suspicious"),
        ([nodule(4, GLASS), nodule(12, PART, 7)], "CT in 3 to 6 months, and diagnostic work-up if"),
        ([nodule(31), nodule(4)], "Diagnostic work-up"),
    ],
)
def test_fleischners_table(findings, advice):
    assert fleischner.for_exam(findings, 60, None, "none")[0].startswith(advice)


def test_fleischner_never_lets_go_an_incomplete_scan_or_advises_for_the_young():
    assert fleischner.for_exam([nodule(4)], 60, "cut", "none") == (fleischner.INCOMPLETE, "cut")
    assert fleischner.for_exam([nodule(12)], 60, "cut", "none")[0].startswith("CT in 3 months")
    assert "does not cover this patient's age" in fleischner.for_exam([nodule(7)], 30, None, "none")[1]
    assert fleischner.for_exam([nodule(40)], 30, None, "none")[0].startswith("Diagnostic work-up")


@pytest.fixture
def scan(phantom, tmp_path):
    tags = {"SeriesInstanceUID": "1.2.3", "PatientID": "007", "PatientSex": "F", "PatientAge": "071Y"}
    return read_scan(write_series(slices_of(around_nodule(phantom), **tags), tmp_path / "in"))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["seriesuid,age", "9.9,50"], Patient(71, True)),
        (["SeriesUID;Age;Sex;Family history;Emphysema", "1.2.3;62,5; m ;Yes;0"], Patient(62.5, False, True, False)),
        (["patient,emphysema,sex", "7,TRUE,NA"], Patient(71, True, None, True)),
        (["seriesuid,patient,age,family_history", "1.2.3,mine,60,", ",mine,50,no"], Patient(60, True, False)),
    ],
)
def test_the_table_goes_before_the_header(lines, expected, scan, tmp_path):
    table(path := tmp_path / "patients.csv", *lines)
    assert Patients(path).of(scan) == expected


@pytest.mark.parametrize(
    ("age", "born", "expected"), [("", "19510203", 72), ("000Y", "19000101", None), ("", "", None)]
)
def test_an_anonymised_age_is_unknown(age, born, expected, scan):
    scan.dicom.headers[0].update({"PatientAge": age, "PatientBirthDate": born})
    assert Patients(None).of(replace(scan, study_date=date(2024, 1, 1))).age == expected


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["id,age", "a,50"], "no column seriesuid or patient"),
        (["seriesuid,sex", "a,1"], "line 2: sex is not understood"),
        (["seriesuid,age", "a,1951"], "line 2: age is not understood"),
        (["patient,age", "a,50", "a,51"], "line 3: it contradicts"),
        (["patient,age", "1.23E+11,50"], "rounded by a spreadsheet"),
    ],
)
def test_an_ambiguous_table_is_refused(lines, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Detector(patients=table(tmp_path / "patients.csv", *lines))


def test_risk_and_advice_reach_every_output_and_follow_the_table(phantom_file, tmp_path):
    header, out = "seriesuid,age,sex,family_history,emphysema", tmp_path / "out"
    command = ["detect", str(phantom_file), "-o", str(out), "--guideline", "fleischner", "--patients"]
    risks = []
    for age in (51.25, 73.75):
        assert main([*command, table(tmp_path / "patients.csv", header, f"chest,{age},F,no,no")]) == 0
        risks.append(float(max(rows(out / "findings.csv"), key=lambda row: float(row["size_mm"]))["brock_high"]))
        assert not any(f'age": {age}'.encode() in data or b"emale" in data for data in contents(out).values())
    odds = [risk / (1 - risk) for risk in risks]
    assert math.log(odds[1] / odds[0]) == pytest.approx(0.0287 * 22.5, abs=0.01)
    result, (row,) = Result.load(out / "chest" / "findings.json"), rows(out / "scans.csv")
    assert row["recommendation"] == result.recommendation == "CT in 3 months, PET/CT or tissue sampling."
    assert "(over 8 mm)" in row["recommendation_rule"] and "Lung-RADS" not in result.paragraph
    assert result.paragraph in (out / "chest" / "report.html").read_text()


def test_the_bundle_takes_the_guideline_too(phantom, tmp_path):
    options = {"dataset_dir": save(around_nodule(phantom), tmp_path / "crop.nii"), "search_region": "whole"}
    run_bundle(PIPELINE, "inference.json", **options, output_dir=tmp_path / "out", guideline="fleischner")
    assert read_json(tmp_path / "out" / "crop" / "findings.json")["guideline"] == "fleischner"
    with pytest.raises(InputError, match="lung-rads, fleischner"):
        run_bundle(PIPELINE, "inference.json", **options, output_dir=tmp_path / "out", guideline="bts")
