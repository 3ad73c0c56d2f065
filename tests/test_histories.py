"""Both guidelines over a nodule's possible histories, and monotonicity when the prior images are missing."""

import random
from dataclasses import replace
from datetime import date, timedelta
from types import SimpleNamespace

import pytest
import torch
from support import as_scan
from test_risk import GLASS, PART, nodule

from data_prep.annotations.patients import Patient
from data_prep.errors import InputError
from data_prep.geometry import Grid
from data_prep.phantom import paint_ellipsoid
from data_prep.volume import Volume
from nodule_cad import Result
from nodule_cad.clinical import fleischner
from nodule_cad.clinical.change import Trail
from nodule_cad.clinical.findings import Measured
from nodule_cad.clinical.follow_up import FollowUp
from nodule_cad.clinical.guidance import as_infection, guidance
from nodule_cad.clinical.like_with_like import Measurement
from nodule_cad.clinical.lung_rads import ORDER
from nodule_cad.clinical.nodule import Nodule, create_sighting
from nodule_cad.clinical.visits import Visit
from nodule_cad.clinical.wording import sentence
from nodule_cad.store.results import Sighting

START, WORK_UP = date(2020, 1, 1), "Diagnostic work-up"
FOLLOW_UP = FollowUp(match_mm=5, min_agreement=0.8, still_there=0.003)


def make_scan(day):
    return SimpleNamespace(id=f"scan-{day}", study_date=START + timedelta(day))


def make_nodule(finding, day=0):
    return Nodule(finding, None, None, None, fat=False).first_seen(make_scan(day))


def apply_history(findings, interval_days=365):
    """Return the last of `findings`, rated with the others as its history. None stands for an absent nodule."""
    sightings = [
        create_sighting(finding, scan.id, scan.study_date)
        if finding
        else Sighting(seriesuid="", date=str(scan.study_date), texture="solid", size_mm=0)
        for index, finding in enumerate(findings)
        for scan in [make_scan(index * interval_days)]
    ]
    return make_nodule(findings[-1]).categorized(sightings).finding


def compare_findings(before, after):
    trail = Trail(make_nodule(after, 365), None)
    trail.join(Measurement(make_nodule(before).finding, None))
    return trail.followed(365).finding


def assess_exam(findings, guideline, not_compared=()):
    numbered = [replace(finding, number=number) for number, finding in enumerate(findings, 1)]
    options = {"all_seen": True, "incomplete": None, "if_none": "none"}
    return guidance(numbered, Patient(), guideline, not_compared=not_compared, **options)


def follow_without_images(findings, day, visits, guideline="lung-rads"):
    """Return an exam's result and its visit, whose images cannot be read."""

    def raise_missing():
        raise InputError("its images are missing.")

    measured = Measured(make_scan(day), None, [make_nodule(finding, day) for finding in findings], [])
    measured = FOLLOW_UP.through(measured, visits) if visits else measured
    exam = assess_exam([item.finding for item in measured.nodules], guideline, measured.gone)
    result = Result(
        **{"seriesuid": "scan", "candidates": (), "warnings": (), "mode": "", "threshold": 0, "weights": {}},
        findings=exam.findings,
        gone=exam.not_compared,
        lung_rads=exam.category.name,
        lung_rads_rule=exam.category.rule,
        recommendation=exam.recommendation,
        software="",
    )
    return result, Visit.of_result(Result.from_json(result.to_json()), measured.scan.study_date, raise_missing)


def get_urgency(recommendation):
    return max(index for index, text in enumerate(fleischner._STEPS.values()) if recommendation.startswith(text))


@pytest.mark.parametrize(
    ("findings", "recommendation"),
    [
        ([nodule(3.0), nodule(4.2), nodule(5.4)], WORK_UP),
        ([nodule(3.0), nodule(5.0), nodule(5.0)], WORK_UP),
        ([nodule(4.2), nodule(5.4)], "No follow-up at low risk"),
        ([None, nodule(5)], "CT in 6 to 12 months"),
        ([None, nodule(3.9)], "No follow-up at low risk"),
        ([None, nodule(5, PART, 3)], "CT in 3 to 6 months"),
        ([None, nodule(12, calcified=True)], "CT in 3 months, PET/CT"),
        ([None, nodule(12, benign="fat")], "CT in 3 months, PET/CT"),
        ([nodule(12, calcified=True)] * 2, "No follow-up."),
        ([nodule(size, calcified=True) for size in (10, 11, 12)], WORK_UP),
        ([nodule(45, calcified=True)], WORK_UP),
        ([nodule(45, benign="fat")], WORK_UP),
        ([nodule(25, benign="fat")], "No follow-up."),
        ([nodule(25, GLASS, benign="fat")], "CT in 6 to 12 months"),
        ([nodule(9.9, benign="juxtapleural")], "No follow-up."),
        ([nodule(10, benign="juxtapleural")], "CT in 3 months"),
        ([nodule(5), nodule(6), nodule(7, benign="juxtapleural")], WORK_UP),
        ([nodule(8, GLASS), nodule(16, GLASS)], f"{WORK_UP}; consider resection"),
        ([nodule(size, GLASS) for size in (8, 9, 10)], f"{WORK_UP}; consider resection"),
        ([nodule(8, GLASS), nodule(8, PART, 3)], f"{WORK_UP}; consider resection"),
        ([nodule(12, PART, size) for size in (3, 4, 5)], WORK_UP),
        ([nodule(12, PART, 7)] * 2, WORK_UP),
    ],
)
def test_fleischner_uses_the_whole_history(findings, recommendation):
    assert assess_exam([apply_history(findings)], "fleischner").recommendation.startswith(recommendation)


def test_solid_part_lasts_across_several_short_intervals():
    findings = [apply_history([nodule(12, PART, 7)] * count, interval_days=50) for count in (2, 3)]
    assert [assess_exam([item], "fleischner").recommendation.startswith(WORK_UP) for item in findings] == [False, True]


def measure_in_planes(plane, axial_mm, coronal_mm):
    sizes_mm = {"axial": axial_mm, "coronal": coronal_mm}
    return nodule(sizes_mm[plane], measurement_plane=plane, plane_sizes_mm=sizes_mm)


@pytest.mark.parametrize(
    ("before", "after", "status", "category"),
    [
        (measure_in_planes("axial", 5, 6.8), measure_in_planes("coronal", 5, 7), "stable", "2"),
        (measure_in_planes("axial", 5, 5), measure_in_planes("coronal", 5, 7.5), "growing", "4A"),
        (measure_in_planes("coronal", 5, 7.5), measure_in_planes("axial", 7.5, 8), "growing", "4B"),
        (measure_in_planes("coronal", 12, 16), measure_in_planes("axial", 12, 13), "stable", "4B"),
        (nodule(5), measure_in_planes("coronal", 5, 7), "growing", "4A"),
        (nodule(14, PART, 9, solid_measurement_plane="coronal"), nodule(14, PART, 5), "stable", "4B"),
        (nodule(14, PART, 5, machine={"solid_mm": 3}), nodule(14, PART, 5), "growing", "4B"),
        (nodule(14, PART, 3), nodule(14, PART, 3.5, machine={"solid_mm": 6}), "growing", "4A"),
    ],
)
def test_planes_and_solid_parts_are_compared_like_with_like(before, after, status, category):
    finding = compare_findings(before, after)
    assert (finding.change.status, finding.lung_rads) == (status, category)


def make_sphere_scan(diameter_mm, density_hu, slice_mm):
    hu = torch.full((60, 60, 60), -850.0)
    paint_ellipsoid(hu, Grid.centered(60, (0, 0, 0), 1.0), (0, 0, 0), diameter_mm, density_hu)
    hu = hu.unflatten(0, (-1, slice_mm)).mean(dim=1)
    return as_scan(Volume(hu.short(), Grid.centered(hu.shape, (0, 0, 0), (slice_mm, 1, 1))))


@pytest.mark.parametrize(
    ("diameter_mm", "density_hu", "axial_mm", "category"),
    [(12, 900, 12.5, "1"), (12, 40, 12.5, "4B"), (12, 900, 14, "4B"), ((12, 12, 20), 900, 12.5, "4B")],
    ids=["unchanged", "not calcified", "wider", "longer"],
)
def test_granuloma_on_thick_slices_stays_benign_only_if_unchanged(diameter_mm, density_hu, axial_mm, category):
    before = replace(measure_in_planes("axial", 12, 12), calcified=True)
    after = measure_in_planes("coronal", axial_mm, 15.8)
    trail = Trail(make_nodule(after, 365), make_sphere_scan(diameter_mm, density_hu, 6))
    trail.join(Measurement(make_nodule(before).finding, make_sphere_scan(12, 900, 1)))
    finding = trail.followed(365).finding
    assert finding.lung_rads == category
    assert assess_exam([finding], "fleischner").recommendation.startswith("No follow-up") == (category == "1")


def test_sentence_names_a_plane_that_is_not_axial():
    assert "measured in the coronal plane" in sentence(measure_in_planes("coronal", 5, 7.5), rated=False)


def test_calcified_nodule_of_the_stored_prior_is_not_taken_for_new():
    granuloma = nodule(12, calcified=True, track="a")
    _, visit = follow_without_images([granuloma, nodule(4, track="b")], 0, [])
    categories = [
        follow_without_images([replace(granuloma, track=track) for track in tracks], 365, [visit])[0].lung_rads
        for tracks in ("c", "cd")
    ]
    assert categories == ["2", "4B"]


def test_nodule_may_have_grown_from_a_stored_prior_in_the_same_lobe():
    results = []
    for lobe in ("RLL", "RUL"):
        _, visit = follow_without_images([nodule(3, lobe=lobe, fissure_distance_mm=30, track="a")], 0, [])
        results.append(follow_without_images([nodule(5.4, track="b")], 365, [visit])[0])
    assert [result.lung_rads for result in results] == ["4A", "3"]
    assert "it may be the 3.0 mm nodule of 2020-01-01" in results[0].lung_rads_rule


@pytest.mark.parametrize("stored_dates", [(), (None,), ("0001-01-01", "2030-01-01")])
def test_stored_history_ends_on_the_date_of_its_visit(stored_dates):
    result, visit = follow_without_images([nodule(9, track="a")], 0, [])
    (stored,) = result.findings
    history = tuple(replace(stored.history[0], date=day) for day in stored_dates)
    visit = Visit.of_result(replace(result, findings=(replace(stored, history=history),)), START, visit.read)
    (prior,) = follow_without_images([], 30, [visit])[0].not_compared
    assert ([item.date for item in prior.history], prior.change.days, prior.lung_rads) == (["2020-01-01"], 30, "4A")


def test_nodule_may_be_new_since_an_unusable_scan():
    result, _ = follow_without_images([nodule(9, track="a")], 365, [Visit.from_unusable_scan(START)])
    assert result.lung_rads == "4B" and "it may be new" in result.lung_rads_rule


def test_infection_explains_new_nodules_but_no_prior_nodule():
    _, visit = follow_without_images([nodule(9, side="left", track="a")], 0, [])
    result, _ = follow_without_images([nodule(9, track=str(index)) for index in range(7)], 365, [visit])
    exams = [assess_exam(result.findings, "lung-rads", not_compared) for not_compared in ((), result.not_compared)]
    assert [as_infection(exam, "lung-rads").category.name for exam in exams] == ["0", "4A"]


def generate_track(rng, exam_count):
    """Return one nodule at each exam, or None where it is absent."""
    size, fraction, lobe = (
        rng.choice([3, 5, 7, 9, 15, 29]),
        rng.choice([0, 0.4, 1, 1]),
        rng.choice(["RUL", "RLL", "LUL"]),
    )
    fields = {"lobe": lobe, "side": "right" if lobe[0] == "R" else "left", "fissure_distance_mm": 20}
    findings = []
    for _ in range(exam_count):
        size = round(max(3, size + rng.gauss(0.3, 1.2)), 1)
        fraction = rng.choice([0, 0.4, 1]) if rng.random() < 0.1 else fraction
        texture = {0: GLASS, 1: "solid"}.get(fraction, PART)
        finding = nodule(size, texture, round(size * fraction, 1), track=str(rng.random()), **fields)
        findings.append(finding if rng.random() < 0.85 else None)
    return findings


@pytest.mark.parametrize("guideline", ["lung-rads", "fleischner"])
def test_missing_images_never_lower_the_category_or_the_recommendation(guideline):
    rng = random.Random(0)
    for _ in range(60):
        exam_count, interval_days, visits = rng.randint(2, 4), rng.choice([92, 365]), []
        tracks = [generate_track(rng, exam_count) for _ in range(rng.randint(1, 3))]
        for index in range(exam_count):
            present = [track[: index + 1] for track in tracks if track[index]]
            result, visit = follow_without_images(
                [track[-1] for track in present], index * interval_days, visits, guideline
            )
            visits.insert(0, visit)
            informed = assess_exam([apply_history(track, interval_days) for track in present], guideline)
            for finding, reference in zip(result.findings, informed.findings, strict=True):
                assert ORDER.index(finding.lung_rads) >= ORDER.index(reference.lung_rads), present
            for prior in (finding for earlier in visits for finding in earlier.findings):
                assert ORDER.index(result.lung_rads) >= ORDER.index(prior.lung_rads)
                assert guideline != "fleischner" or get_urgency(result.recommendation) >= get_urgency(prior.advice)
            if guideline == "fleischner":
                assert get_urgency(result.recommendation) >= get_urgency(informed.recommendation), present
