from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
import torch
from support import LIDC_NODULES, as_scan, nearest, read_json, rows, save

from data_prep.annotations.tables import Sphere
from data_prep.phantom import breathed, chest_phantom, paint_ellipsoid
from data_prep.reading.scan import Scan
from data_prep.sampling.degrade import thicken
from data_prep.volume import Volume
from nodule_cad import InputError
from nodule_cad.cli import main
from nodule_cad.clinical.findings import Measured
from nodule_cad.detection.marks import Mark

PLACES = {
    "stable": (-82, 22, 28),
    "growing": (76, 38, -24),
    "shrinking": (-62, -32, -12),
    "new": (70, 10, 45),
    "gone": (-60, 45, -35),
}
BEFORE, NOW = (
    {"stable": 7, "growing": 7, "shrinking": 13, "gone": 9},
    {"stable": 7, "growing": 10, "shrinking": 9, "new": 7},
)


def chest(sizes):
    return chest_phantom([Sphere(PLACES[name], size) for name, size in sizes.items()], spacing_kji_mm=1.5)


def test_each_kind_of_change(tmp_path):
    now, before = save(chest(NOW), tmp_path / "now.nii"), save(breathed(chest(BEFORE)), tmp_path / "before.nii")
    dates = ["--scan-date", "2024-07-01", "--prior-date", "2023-12-01"]
    assert main(["detect", str(now), "--prior", str(before), *dates, "-o", str(tmp_path / "out")]) == 0
    result = read_json(tmp_path / "out" / "now" / "findings.json")
    found = {finding["change"]["status"]: finding for finding in result["findings"] + result["gone"]}
    assert found.keys() == PLACES.keys() and len(result["findings"]) == 4
    for status, finding in found.items():
        assert finding["center_lps_mm"] == pytest.approx(PLACES[status], abs=3)
    assert [found[status]["lung_rads"] for status in NOW] == ["2", "4B", "3", "4A"]
    assert found["growing"]["change"]["doubling_days"] == pytest.approx(213 / np.log2((10 / 7) ** 3), rel=0.25)
    assert found["stable"]["change"]["doubling_days"] is None
    page = (tmp_path / "out" / "now" / "report.html").read_text()
    assert "In the prior scan only" in page and "Diameter" not in page
    for finding, row in zip(result["findings"], rows(tmp_path / "out" / "findings.csv"), strict=True):
        assert (
            f"{finding['size_mm']:.1f} mm" in finding["lung_rads_rule"]
            and f"<td>{finding['size_mm']:.1f}&nbsp;mm" in page
        )
        assert (row["size_mm"], row["change"]) == (str(finding["size_mm"]), finding["change"]["status"])
    assert rows(tmp_path / "out" / "scans.csv")[0]["recommendation"] == result["recommendation"]


def followed(detector, before, now, days, prior_slice_mm=1.5):
    """One nodule, given by its size, its density and perhaps a solid part at each of two scans."""
    scans = []
    for seed, ((size, hu, *solid_part), day) in enumerate(((now, days), (before, 0))):
        volume = chest_phantom([], spacing_kji_mm=1.5, seed=0)
        painted = volume.data.float()
        paint_ellipsoid(painted, volume.grid, PLACES["stable"], size, hu)
        for solid_mm in solid_part:
            paint_ellipsoid(painted, volume.grid, PLACES["stable"], solid_mm, 40)
        painted += 10 * torch.randn(painted.shape, generator=torch.Generator().manual_seed(seed + 1))
        thickness = prior_slice_mm if seed else 1.5
        volume = Volume(thicken(painted, thickness / 1.5, 0.5).short(), volume.grid)
        scans.append(Scan("test", volume, thickness, study_date=date(2020, 1, 1) + timedelta(day)))
    return nearest(detector.detect(scans[0], prior=scans[1]).findings, PLACES["stable"])


@pytest.mark.parametrize(
    ("before", "now", "days", "status", "category"),
    [
        ((5.7, 40), (6.8, 40), 365, "stable", "3"),
        ((9, 40), (13, 40), 1096, "growing", "4B"),
        ((9, -550), (9, 40), 365, "growing", "4B"),
        ((12, 800), (12, 800), 365, "stable", "1"),
        ((12, 800), (16, 800), 365, "growing", "4B"),
    ],
    ids=["across a boundary", "over years", "turned solid", "calcified", "calcified and growing"],
)
def test_a_nodule_that_gets_worse_is_never_talked_down(detector, before, now, days, status, category):
    finding = followed(detector, before, now, days)
    assert (finding.change.status, finding.lung_rads) == (status, category)


def test_a_small_new_solid_part_is_not_taken_for_noise(detector):
    finding = followed(detector, (16, -600), (16, -600, 5), 365)
    assert (finding.texture, finding.change.status) == ("part-solid", "growing")
    assert "new solid part" in finding.lung_rads_rule and finding.lung_rads in ("4A", "4B")


@pytest.mark.parametrize(("hu", "prior_slice_mm", "prior_texture"), [(-150, 6, "solid"), (-430, 2.5, "ground-glass")])
def test_partial_volume_in_the_prior_is_not_a_change_of_texture(hu, prior_slice_mm, prior_texture, detector):
    finding = followed(detector, (5, hu), (5, hu), 365, prior_slice_mm=prior_slice_mm)
    assert (finding.change.prior_texture, finding.texture) == (prior_texture, "solid")
    assert (finding.change.status, finding.lung_rads) == ("stable", "2")


def test_a_real_scan_with_one_nodule_grown(detector, lidc):
    place, diameter = min(LIDC_NODULES, key=lambda nodule: nodule[1])
    prior = replace(
        lidc.scan,
        volume=breathed(lidc.scan.volume, [(place, diameter, 1 / 1.4)]),
        study_date=date(1999, 6, 1),
        dicom=None,
    )
    result = detector.detect(lidc.scan, prior=prior)
    grown = nearest(result.findings, place)
    assert grown.change.status == "growing" and not result.gone
    assert grown.volume_mm3 / grown.change.prior_volume_mm3 == pytest.approx(1.4**3, rel=0.25)
    assert {finding.change.status for finding in result.findings if finding is not grown} == {"stable"}


def is_search_of(search, scan):
    return np.allclose(search.volume.grid.bounds_lps_mm, scan.volume.grid.bounds_lps_mm, atol=0.01)


def test_real_nodules_that_the_networks_miss_are_not_gone(detector, lidc, monkeypatch):
    position, diameter_mm = min(LIDC_NODULES, key=lambda nodule: nodule[1])
    volume = breathed(lidc.scan.volume, [(position, diameter_mm, 1.3)])
    scan = replace(lidc.scan, volume=volume, study_date=date(2001, 1, 1), dicom=None)
    prior_marks = [Mark(f.center_lps_mm, f.diameter_mm, probability=f.probability) for f in lidc.result.findings]
    monkeypatch.setattr(
        type(detector.pipeline), "marks", lambda _, search: [] if is_search_of(search, scan) else prior_marks
    )
    monkeypatch.setattr(Measured, "look", lambda *_: None)
    result = detector.detect(scan, prior=lidc.scan)
    assert len(result.findings) + len(result.not_compared) == len(lidc.result.findings)
    grown = nearest(result.findings, np.add(position, (30, -45, 400)))
    assert (grown.change.status, grown.probability, grown.lung_rads) == ("growing", 0, "4B")
    assert {finding.change.status for finding in result.findings if finding is not grown} <= {"stable"}


def test_the_prior_is_looked_at_before_a_nodule_is_called_new(detector, phantom, monkeypatch):
    pipeline, marks = detector.pipeline, type(detector.pipeline).marks
    now, before = as_scan(phantom, study_date=date(2024, 1, 1)), as_scan(breathed(phantom), study_date=date(2023, 1, 1))
    for missed in (before, now):
        monkeypatch.setattr(
            type(pipeline),
            "marks",
            lambda self, search, missed=missed: [] if is_search_of(search, missed) else marks(self, search),
        )
        result = detector.detect(now, prior=before)
        assert [finding.change.status for finding in result.findings] == ["stable"] * 3 and not result.gone


@pytest.mark.parametrize(
    ("prior", "cause"),
    [
        ({"patient_id": "B", "study_date": date(2023, 1, 1)}, "patient id differs"),
        ({"patient_id": "A"}, "Set prior_date"),
        ({"patient_id": "A", "study_date": date(2025, 1, 1)}, "not dated before"),
    ],
)
def test_a_pair_that_cannot_be_compared_is_refused(detector, phantom, prior, cause):
    with pytest.raises(InputError, match=cause):
        detector.examine(as_scan(phantom, patient_id="A", study_date=date(2024, 1, 1)), prior=as_scan(phantom, **prior))
