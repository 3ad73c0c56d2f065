"""Opacified, consolidated or collapsed lung makes an exam incomplete."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from stub_networks import make_chest
from support import as_scan

from data_prep.lung_codes import LOBES
from data_prep.phantom import chest_phantom, made_up_lobes, paint_ellipsoid
from data_prep.volume import Volume
from nodule_cad import Detector
from nodule_cad.detection.pipeline import Pipeline


@pytest.fixture(scope="module")
def healthy_chest():
    return chest_phantom([], spacing_kji_mm=2.5)


@pytest.fixture
def lung_only_detector(detector, monkeypatch):
    """Run the lung network only, so that no finding can raise the category."""
    monkeypatch.setattr(Pipeline, "marks", lambda *_: [])
    monkeypatch.setattr(Pipeline, "lobes", lambda *_: None)
    return detector


def get_opacified_sides(result):
    return [side for side in ("right", "left") if f"the {side} lung is opacified" in " ".join(result.warnings)]


@pytest.mark.parametrize(
    ("lobe_names", "expected_sides"),
    [
        ((), []),
        *(((name,), ["right" if name[0] == "R" else "left"]) for name in LOBES),
        (("RLL", "LLL"), ["right", "left"]),
    ],
)
def test_opacified_lobes_make_exam_incomplete(lobe_names, expected_sides, lung_only_detector, healthy_chest):
    lobe_map = made_up_lobes(healthy_chest).numpy()
    selected = np.isin(lobe_map, [LOBES[name] for name in lobe_names])
    mask = torch.from_numpy(selected | (ndimage.binary_dilation(selected, iterations=2) & (lobe_map == 0)))
    hu = torch.where(mask, healthy_chest.data.clamp(min=30), healthy_chest.data)
    result = lung_only_detector.detect(as_scan(Volume(hu, healthy_chest.grid)))
    assert (get_opacified_sides(result), result.lung_rads) == (expected_sides, "0" if lobe_names else "1")


def test_undetected_consolidation_inside_lung_makes_exam_incomplete(lung_only_detector, healthy_chest):
    hu = healthy_chest.data.float()
    paint_ellipsoid(hu, healthy_chest.grid, (-70, 15, 0), 48, -150)
    result = lung_only_detector.detect(as_scan(Volume(hu.short(), healthy_chest.grid)))
    assert (get_opacified_sides(result), result.lung_rads) == (["right"], "0")


def test_nodules_are_not_reported_as_opacities(stub_networks):
    result = Detector().detect(as_scan(make_chest({"right_upper": 20, "right_lower": 20, "left_upper": 20})))
    assert len(result.findings) == 3 and not result.warnings


@pytest.mark.parametrize(("patient_id", "expected_sides"), [("LIDC-IDRI-0314", ["right"]), ("LIDC-IDRI-0003", [])])
def test_real_upper_lobe_collapse_is_reported(patient_id, expected_sides, lung_only_detector, data):
    if not (scan_directory := data / "scans" / patient_id).is_dir():
        pytest.skip(f"{patient_id} is not unpacked")
    result = lung_only_detector.detect(scan_directory)
    assert (get_opacified_sides(result), result.lung_rads) == (expected_sides, "0" if expected_sides else "1")
