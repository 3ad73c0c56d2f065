"""An exam's category, its next step, and what is suggested beside them."""

import csv
import statistics
from collections import defaultdict
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from support import as_scan, nearest, rows, save

from data_prep.annotations.tables import Sphere
from data_prep.geometry import Grid
from data_prep.phantom import chest_phantom, paint_ellipsoid
from data_prep.volume import Volume
from nodule_cad import Change
from nodule_cad.clinical.advice import categorize_exam, exam_suggestions, recommendation


@pytest.fixture
def finding(phantom_result):
    return phantom_result.findings[0]


@pytest.mark.parametrize(
    ("nodules", "whole", "cut"),
    [
        ([], "1", "0"),
        (["1"], "1", "0"),
        (["1", "2"], "2", "0"),
        (["2", "3"], "3", "3"),
        (["4A", "4B", "3"], "4B", "4B"),
    ],
)
def test_the_worst_nodule_sets_the_exam(nodules, whole, cut, finding):
    findings = [replace(finding, lung_rads=name) for name in nodules]
    assert [categorize_exam(findings, incomplete=reason).name for reason in (None, "cut")] == [whole, cut]


def test_each_category_has_its_next_step(finding):
    steps = {"0": "repeat", "1": "12 months", "2": "12 months", "3": "6 months", "4A": "3 months", "4B": "work-up"}
    assert all(step in recommendation(name, []) for name, step in steps.items())
    with_pet = ["PET" in recommendation("4A", [replace(finding, lung_rads="4A", solid_mm=size)]) for size in (7.9, 8)]
    assert with_pet == [False, True]


def test_over_six_nodules_may_be_infection_unless_they_are_known(finding):
    known = replace(finding, change=Change(status="stable", days=365, prior_center_lps_mm=(0, 0, 0)))
    exams = ([finding] * 6, [finding] * 7, [known] * 9, [replace(finding, texture="part-solid", size_mm=35)])
    assert ["infection" in " ".join(exam_suggestions(exam)) for exam in exams] == [False, True, False, True]


def test_the_covid_scan_is_said_to_be_perhaps_infection(detector, data, tmp_path):
    if not (scan := data / "unread" / "COVID-19-NY-SBU-A042359").is_dir():
        pytest.skip("unread/ was not unpacked")
    result = detector.run(scan, tmp_path, outputs="report")[0].result
    assert result.lung_rads.startswith("4") and "infection" in rows(tmp_path / "scans.csv")[0]["suggestions"]
    assert all("may be infection" in path.read_text() for path in tmp_path.rglob("*.html"))


def test_a_small_nodule_on_the_pleura_may_be_benign_and_keeps_its_category(detector):
    on_pleura, inside = (-118.5, 2.0, -10.0), (76.0, 38.0, -24.0)
    chest = chest_phantom([Sphere(on_pleura, 7.5), Sphere(inside, 7.5)], spacing_kji_mm=1.25)
    findings = detector.examine(as_scan(chest)).result.findings
    assert "juxtapleural" in nearest(findings, on_pleura).suggestions[0] and not nearest(findings, inside).suggestions
    assert {finding.lung_rads for finding in findings} <= {"3", "4A"}


@pytest.mark.parametrize("hu", [300, 400, 900])
def test_a_user_can_repeat_the_rule_for_calcified_from_the_mask_and_the_scan(hu, quick, phantom, tmp_path):
    grid = Grid.centered((24, 64, 64), (5, 5, 5), (2, 0.7, 0.7))
    values = phantom.data.new_full(grid.shape, -850).float()
    paint_ellipsoid(values, grid, (5, 5, 5), 12, hu)
    (outcome,) = quick.run(save(Volume(values.short(), grid), tmp_path / "ct.nii"), tmp_path / "out", outputs="masks")
    scan, mask = nib.load(tmp_path / "ct.nii"), nib.load(tmp_path / "out" / "ct" / "nodules.nii.gz").get_fdata() == 1
    places, inside = nib.affines.apply_affine(scan.affine, np.argwhere(mask)), scan.get_fdata()[mask]
    (finding,) = outcome.result.findings
    middle = np.linalg.norm(places - places.mean(axis=0), axis=1) <= finding.diameter_mm / 4
    assert finding.calcified == (np.median(inside[middle]) >= 350 and np.mean(inside >= 200) >= 0.2) == (hu > 350)


@pytest.mark.slow
def test_on_real_crops_solid_calcification_gets_1_and_no_suspicious_nodule_does(quick, data, tables):
    ratings, rated_1 = defaultdict(list), defaultdict(list)
    with (tables / "readers.csv").open() as file:
        for row in csv.DictReader(file):
            ratings[row["name"]].append((int(row["calcification"]), int(row["malignancy"])))
    # All of dev, and the three suspicious nodules of the training crops whose middles are densest.
    hardest = ("LIDC-IDRI-0576_0", "LIDC-IDRI-0011_1", "LIDC-IDRI-0462_0")
    for crop in rows(tables / "crops.csv"):
        if crop["name"] in ratings and (crop["split"] == "dev" or crop["name"] in hardest):
            calcification, malignancy = zip(*ratings[crop["name"]], strict=True)
            group = "calcified" if statistics.median(calcification) == 3 else statistics.mean(malignancy) >= 3.5
            if group:
                findings = quick.detect(data / "crops" / crop["split"] / f"{crop['name']}.mha").findings
                center = [float(crop[f"coord{axis}"]) for axis in "XYZ"]
                rated_1[group].append(bool(findings) and nearest(findings, center).lung_rads == "1")
    assert np.mean(rated_1["calcified"]) >= 0.9 and len(rated_1[True]) > 20 and not any(rated_1[True])
