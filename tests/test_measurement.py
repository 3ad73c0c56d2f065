import numpy as np
import pytest
import torch
from support import as_scan, nearest

from data_prep.geometry import Grid, sphere_volume_mm3
from data_prep.phantom import NODULES, paint_ellipsoid
from data_prep.volume import Volume

CENTER = (0.3, -0.4, 0.2)


@pytest.fixture(scope="module")
def measure(quick):
    def run(*layers, noise_hu=20):
        grid = Grid.centered((64, 90, 90), (0, 0, 0), (1, 0.7, 0.7))
        hu = torch.full(grid.shape, -850.0)
        hu[:, :2] = 40  # The chest wall.
        for axes, value, *offset in layers:
            paint_ellipsoid(hu, grid, np.add(CENTER, offset[0] if offset else 0), axes, value)
        hu += noise_hu * torch.randn(grid.shape, generator=torch.Generator().manual_seed(0))
        return nearest(quick.detect(as_scan(Volume(hu.short(), grid))).findings, CENTER)

    return run


@pytest.mark.parametrize(
    ("axes", "plane"),
    [
        *((axes, "axial") for axes in [(5, 5, 5), (7, 5, 6), (8, 11, 9), (15, 15, 12), (30, 30, 30)]),
        ((22, 16, 20), "coronal"),
        ((24, 30, 27), "sagittal"),
    ],
)
def test_ellipsoids_are_measured_within_half_a_millimetre(measure, axes, plane):
    finding = measure((axes, 40))
    short_mm, long_mm = sorted(axes)[1:] if plane != "axial" else sorted(axes[:2])
    assert finding.measurement_plane == plane
    assert (finding.long_axis_mm, finding.short_axis_mm) == pytest.approx((long_mm, short_mm), abs=0.5)
    assert finding.plane_sizes_mm["axial"] == pytest.approx(np.mean(axes[:2]), abs=0.5)
    assert finding.volume_mm3 == pytest.approx(np.pi / 6 * np.prod(axes), rel=0.1)
    assert finding.volume_mm3 == pytest.approx(sphere_volume_mm3(finding.diameter_mm), rel=0.01)
    assert finding.center_lps_mm == pytest.approx(CENTER, abs=0.3)
    assert (finding.texture, finding.calcified) == ("solid", False)


def test_ground_glass_and_a_solid_part(measure):
    hazy, mixed = measure((14, -600)), measure((18, -600), (7, 40))
    assert (hazy.texture, hazy.solid_mm, hazy.mean_hu) == ("ground-glass", 0, pytest.approx(-600, abs=40))
    assert (mixed.texture, mixed.solid_mm, mixed.lung_rads) == ("part-solid", pytest.approx(7, abs=0.9), "4A")


@pytest.mark.parametrize("layers", [[(20, 800)], [(6, 600)], [(10, 40), (6.5, 700)]], ids=["whole", "small", "central"])
def test_benign_calcification_is_category_1(measure, layers):
    finding = measure(*layers)
    assert (finding.calcified, finding.lung_rads) == (True, "1")


@pytest.mark.parametrize(
    ("layers", "noise_hu"),
    [([(20, 250)], 20), ([(20, 60)], 200), ([(20, 400), (17, 40)], 20), ([(20, 40), (7, 1500, (6, 0, 0))], 20)],
    ids=["contrast", "a sharp kernel's noise", "its bright rim", "an eccentric fleck"],
)
def test_other_dense_voxels_are_not(measure, layers, noise_hu):
    finding = measure(*layers, noise_hu=noise_hu)
    assert (finding.calcified, finding.lung_rads) == (False, "4B")


@pytest.mark.parametrize(
    ("layers", "fat"),
    [([(18, 40), (8, -90)], True), ([(18, -80)], True), ([(18, 40)], False), ([(18, 40), (5, -900)], False)],
    ids=["a pocket", "all fat", "none", "a cavity"],
)
def test_fat_is_suggested_and_changes_nothing(measure, layers, fat):
    finding = measure(*layers)
    assert (any("fat" in text for text in finding.suggestions), finding.lung_rads) == (fat, "4B")


def test_slice_number_and_distance_to_the_pleura(phantom, phantom_result):
    finding = nearest(phantom_result.findings, NODULES[0].center_lps_mm)
    assert abs(finding.slice_number - 1 - phantom.grid.kji_from_lps(NODULES[0].center_lps_mm)[0]) <= 1
    assert finding.pleura_distance_mm == pytest.approx(20, abs=4)
