"""Neither a nodule's orientation nor the slice thickness lowers its category."""

import math

import numpy as np
import pytest
import torch
from support import as_scan, nearest

from data_prep.geometry import Grid
from data_prep.phantom import paint_ellipsoid
from data_prep.volume import Volume
from nodule_cad import Detector
from nodule_cad.detection.marks import Mark
from nodule_cad.detection.pipeline import Pipeline

CENTER = (0.3, -0.2, 0.0)
SOLID_HU, GROUND_GLASS_HU = 40, -600
CENTERED, STRADDLING = 0.0, 0.5  # The offset of a slice's centre from the nodule's, in slices.


@pytest.fixture(scope="module")
def lenient_detector():
    return Detector(search_region="whole", threshold=0.01)


@pytest.fixture
def measure_nodule(lenient_detector, monkeypatch):
    def detect_nodule(layers, thickness_mm=1.0, phase=CENTERED, *, is_coronal=False, run_detection=False):
        """`layers` are (axes in mm, HU, optional offset). Each slice is the mean of 0.5 mm sections."""
        section_count, slice_count = round(thickness_mm * 2), 2 * math.ceil(20 / thickness_mm) + 1
        center = (0, 0, phase * thickness_mm)
        fine_grid = Grid.centered((slice_count * section_count, 56, 56), center, (0.5, 0.7, 0.7))
        hu = torch.full(fine_grid.shape, -850.0)
        hu[:, :2] = SOLID_HU  # The chest wall.
        for axes_mm, density_hu, *offset in layers:
            paint_ellipsoid(hu, fine_grid, np.add(CENTER, offset[0] if offset else 0), axes_mm, density_hu)
        hu = hu.unflatten(0, (slice_count, section_count)).mean(dim=1)
        hu += 20 * torch.randn(hu.shape, generator=torch.Generator().manual_seed(0))
        grid = Grid.centered(hu.shape, center, (thickness_mm, 0.7, 0.7))
        if is_coronal:
            grid = Grid(grid.shape, grid.kji_to_lps[[0, 2, 1, 3]])
        if not run_detection:  # Only the segmentation network runs, which halves the time.
            diameter_mm = float(np.cbrt(np.broadcast_to(layers[0][0], 3).prod()))
            monkeypatch.setattr(Pipeline, "marks", lambda *_: [Mark(CENTER, diameter_mm, probability=0.9)])
        return nearest(lenient_detector.detect(as_scan(Volume(hu.short(), grid))).findings, CENTER)

    return detect_nodule


@pytest.mark.parametrize(
    ("axes_mm", "thickness_mm", "expected_planes"),
    [
        ((10, 5, 5), 1, ["axial"]),
        ((5, 10, 5), 2.5, ["axial"]),
        ((5, 5, 10), 1, ["coronal", "sagittal"]),
        ((5, 5, 10), 2.5, ["coronal", "sagittal"]),
        ((5, 5, 10), 5, ["coronal", "sagittal"]),
        ((5.5, 4, 9.5), 1, ["coronal"]),
        ((4, 5.5, 9.5), 1, ["sagittal"]),
    ],
)
def test_elongated_nodule_has_same_category_in_any_orientation(axes_mm, thickness_mm, expected_planes, measure_nodule):
    finding = measure_nodule([(axes_mm, SOLID_HU)], thickness_mm, run_detection=thickness_mm == 1)
    assert finding.measurement_plane in expected_planes
    assert (finding.lung_rads, finding.size_mm) == ("3", pytest.approx(7.5, abs=0.6))
    assert finding.plane_sizes_mm[finding.measurement_plane] == finding.size_mm
    points = np.array([finding.long_axis_lps_mm, finding.short_axis_lps_mm])
    assert np.ptp(points[..., ("sagittal", "coronal", "axial").index(finding.measurement_plane)]) == 0
    long_vector, short_vector = points[:, 1] - points[:, 0]
    assert np.abs(long_vector).argmax() == np.argmax(axes_mm)
    lengths_mm = np.linalg.norm([long_vector, short_vector], axis=1)
    assert lengths_mm == pytest.approx((finding.long_axis_mm, finding.short_axis_mm), abs=0.01)
    assert points.mean(axis=1) == pytest.approx(np.array([CENTER, CENTER]), abs=1.5)


def test_elongated_solid_part_is_measured_in_its_own_plane(measure_nodule):
    finding = measure_nodule([(20, GROUND_GLASS_HU), ((5, 5, 10), SOLID_HU)])
    assert (finding.measurement_plane, finding.lung_rads) == ("axial", "4A")
    assert finding.solid_measurement_plane != "axial" and finding.solid_mm == pytest.approx(7.5, abs=0.9)


@pytest.mark.parametrize("phase", [CENTERED, STRADDLING])
@pytest.mark.parametrize(
    ("diameter_mm", "thickness_mm", "expected_category"),
    [(5, 5, "2"), (6.3, 5, "3"), (7, 3, "3"), (7, 6, "3"), (7, 8, "3"), (9, 8, "4A"), (15.4, 6, "4B")],
)
def test_solid_sphere_on_thick_slices_stays_solid_and_axial(
    diameter_mm, thickness_mm, expected_category, phase, measure_nodule
):
    finding = measure_nodule([(diameter_mm, SOLID_HU)], thickness_mm, phase, run_detection=thickness_mm == 6)
    assert (finding.texture, finding.measurement_plane, finding.lung_rads) == ("solid", "axial", expected_category)


def test_thick_coronal_slices_are_corrected_along_their_own_normal(measure_nodule):
    finding = measure_nodule([(7, SOLID_HU)], 6, STRADDLING, is_coronal=True)
    assert (finding.texture, finding.measurement_plane, finding.lung_rads) == ("solid", "coronal", "3")


@pytest.mark.parametrize("phase", [CENTERED, STRADDLING])
@pytest.mark.parametrize(("solid_mm", "thickness_mm", "expected_category"), [(4, 5, "3"), (7, 6, "4A"), (9, 6, "4B")])
def test_solid_part_on_thick_slices_keeps_category(solid_mm, thickness_mm, expected_category, phase, measure_nodule):
    finding = measure_nodule([(20, GROUND_GLASS_HU), (solid_mm, SOLID_HU)], thickness_mm, phase)
    assert (finding.texture, finding.lung_rads) == ("part-solid", expected_category)


@pytest.mark.parametrize("thickness_mm", [1, 2.5, 5])
@pytest.mark.parametrize("diameter_mm", [8, 14])
def test_ground_glass_stays_ground_glass(diameter_mm, thickness_mm, measure_nodule):
    finding = measure_nodule([(diameter_mm, GROUND_GLASS_HU)], thickness_mm)
    assert (finding.texture, finding.lung_rads) == ("ground-glass", "2")


@pytest.mark.parametrize(("thickness_mm", "phase"), [(1, CENTERED), (6, 0.25), (8, CENTERED), (8, 0.25)])
def test_calcium_above_the_centre_is_not_benign_at_any_thickness(thickness_mm, phase, measure_nodule):
    finding = measure_nodule([(11, SOLID_HU), ((7, 7, 3.5), 2000, (0, 0, 3.3))], thickness_mm, phase)
    assert not finding.calcified and finding.lung_rads == "4A"


def test_complete_calcification_on_thick_slices_is_benign(measure_nodule):
    assert measure_nodule([(12, 900)], 5).lung_rads == "1"
