"""Readers' outlines as training labels, and the calibration that stays with the determiner's weights."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import BRIEF, BUNDLES, HEADER, around_nodule, as_scan, run_bundle, save, table

from data_prep.geometry import Grid
from data_prep.sampling.irregular import made_irregular
from data_prep.sampling.lesions import Lesion
from data_prep.training_set.cases import load_cases
from data_prep.volume import Volume
from nodule_cad import Detector, InputError
from nodule_cad.cli import main
from nodule_cad.detection.outline_calibration import CALIBRATION_FILE, OutlineCalibration, Rule
from nodule_cad.store.layout import PARTS, WEIGHTS

DETERMINER = PARTS["determiner"]


def test_each_voxel_gets_the_share_of_readers_who_outlined_it(phantom, phantom_file, tmp_path):
    radius = np.linalg.norm(phantom.grid.points_lps_mm() - (60, 0, 0), axis=-1)
    bits = sum((radius < mm) << reader for reader, mm in enumerate((5, 5, 8, 12))).astype(np.uint8)
    save(Volume(torch.from_numpy(bits), phantom.grid), tmp_path / "readers" / "chest_readers.nii")
    options = ["--annotations", table(tmp_path / "a.csv", HEADER, "chest,60,0,0,13"), "--readers", tmp_path / "readers"]
    assert main(["prepare", str(phantom_file), *map(str, options), "-o", str(tmp_path / "out")]) == 0
    (case,) = load_cases(tmp_path / "out")
    places = np.rint(case.grid.kji_from_lps([(60 + mm, 0, 0) for mm in (0, 6.5, 10, 15)])).astype(int)
    assert case.array("nodules")[tuple(places.T)] / 255 == pytest.approx([1, 0.5, 0.25, 0], abs=0.06)


@pytest.fixture
def own(tmp_path):
    """The models folder of the determiner in a copy of the bundles."""
    return shutil.copytree(BUNDLES, tmp_path / "bundles") / DETERMINER / "models"


def measured(models, phantom):
    return (
        Detector(bundles=models.parents[1], search_region="whole").detect(as_scan(around_nodule(phantom))).findings[0]
    )


def test_weights_without_a_calibration_are_not_given_the_shipped_one(own, phantom):
    (own / CALIBRATION_FILE).unlink()
    assert OutlineCalibration.beside(own / "model.pt").added_to_long_mm == Rule({}, 0)
    assert measured(own, phantom).spiculated is None and "spiculation" in measured(own, phantom).brock_note


def test_the_calibration_beside_the_weights_decides(own, phantom):
    before, shipped = measured(own, phantom), OutlineCalibration.beside(own / "model.pt")
    longer = replace(shipped.added_to_long_mm, bias=shipped.added_to_long_mm.bias + 1)
    replace(shipped, added_to_long_mm=longer, spiculated=Rule({}, 1)).write(own)
    after = measured(own, phantom)
    assert after.long_axis_mm == pytest.approx(before.long_axis_mm + 1, abs=0.11)
    assert (before.spiculated, after.spiculated, after.volume_mm3) == (False, True, before.volume_mm3)


def test_a_damaged_calibration_is_refused(own, phantom):
    (own / CALIBRATION_FILE).write_text('{"format_version": 1, "outlines": {}}')
    with pytest.raises(InputError, match="corrupt"):
        measured(own, phantom)


def test_retrained_weights_inherit_the_calibration_of_those_they_started_from(own, prepared, tmp_path):
    (own / CALIBRATION_FILE).unlink()
    options = {**BRIEF, "dataset_dir": prepared, "output_dir": tmp_path / "run"}
    run_bundle(DETERMINER, "train.json", root=own.parents[1], **options)
    assert main(["adopt", str(tmp_path / "run"), "--into", str(tmp_path / "new")]) == 0
    adopted = OutlineCalibration.beside(tmp_path / "new" / DETERMINER / WEIGHTS)
    assert adopted == OutlineCalibration.beside(own / "model.pt")
    assert adopted != OutlineCalibration.beside(BUNDLES / DETERMINER / WEIGHTS)


@pytest.mark.parametrize("seed", range(6))
def test_an_irregular_lesion_is_no_longer_round_but_keeps_its_size(seed):
    ball = torch.from_numpy(np.linalg.norm(Grid.centered(31, (0, 0, 0), 1).points_lps_mm(), axis=-1) < 8).float()
    lesion = made_irregular(Lesion(800 * ball, ball), np.random.default_rng(seed), fine=True)
    radii = np.linalg.norm((voxels := np.argwhere(lesion.mask.numpy() > 0.5)) - voxels.mean(axis=0), axis=1)
    assert lesion.diameter == pytest.approx(16, rel=0.15) and radii.max() > 1.1 * lesion.diameter / 2
