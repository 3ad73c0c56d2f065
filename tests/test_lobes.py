"""The lobes, each finding's place among them, and training data for them."""

import shutil

import numpy as np
import pytest
import torch
from support import BUNDLES, HEADER, LIDC_NODULES, as_scan, nearest, save, table
from test_reading import turned

from data_prep.annotations.tables import Sphere
from data_prep.geometry import Grid
from data_prep.lung_codes import LOBES, RIGHT
from data_prep.phantom import chest_phantom, made_up_lobes
from data_prep.reading.discovery import read_scan
from data_prep.reading.volume_files import read_volume_file
from data_prep.volume import Volume
from nodule_cad import Detector
from nodule_cad.cli import main
from nodule_cad.detection.lobe_map import DividedLung, Lobes
from nodule_cad.store.layout import PARTS


def test_real_nodules_lie_in_their_lobes_and_the_lobes_fill_the_lungs(lidc):
    findings, mask = [nearest(lidc.result.findings, place) for place, _ in LIDC_NODULES], lidc.lobe_mask()
    assert [finding.lobe for finding in findings] == ["LLL", "LUL", "RUL"]
    for finding in findings:
        assert (
            mask[tuple(np.rint(lidc.scan.volume.grid.kji_from_lps(finding.center_lps_mm)).astype(int))]
            == LOBES[finding.lobe]
        )
    assert np.array_equal(np.array([0, 1, 1, 1, 2, 2], np.uint8)[mask], lidc.lung_mask())


def test_the_lobes_agree_with_a_public_mask(detector, data):
    if not (folder := data / "scans" / "LIDC-IDRI-0009").is_dir():
        pytest.skip("LIDC-IDRI-0009 was not unpacked")
    examined = detector.examine(scan := read_scan(folder))
    values, grid = read_volume_file(data / "lobes" / f"{scan.id}_LobeSegmentation.nrrd")
    theirs = Volume(torch.from_numpy(values.astype(np.uint8)), grid).resample(scan.volume.grid, nearest=True).numpy()
    ours = examined.lobe_mask()
    pairs = [(ours == label, theirs == label + 3) for label in LOBES.values()]
    assert np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]) > 0.92


def test_the_order_of_the_voxels_does_not_matter(detector, phantom, phantom_result):
    other = detector.detect(as_scan(turned(phantom, (2, 0, 1), (0, 2))))
    for finding in phantom_result.findings:
        assert finding.lobe[0] == finding.side[0].upper()
        assert nearest(other.findings, finding.center_lps_mm).lobe == finding.lobe


@pytest.mark.parametrize(
    ("height", "expected"),
    [(20, ("RUL", None, 20)), (4, ("RUL", "RLL", 4)), (-3, ("RLL", "RUL", 3)), (-9, ("RLL", None, 9))],
)
def test_a_place_near_a_fissure_names_both_lobes(height, expected):
    grid = Grid.centered(40, (0, 0, 0), 2)
    z = grid.points_lps_mm()[..., 2]
    lung = DividedLung(grid, np.stack([z, np.full_like(z, -30), -z]), np.ones(grid.shape, bool))
    assert Lobes({RIGHT: lung}, 5, 0.9).locate(np.array([[1.0, 1.0, height]]), RIGHT) == expected


def test_a_small_nodule_on_a_fissure_may_be_juxtapleural(detector):
    healthy = detector.examine(as_scan(chest_phantom([], spacing_kji_mm=2)))
    fissure = healthy.lobes.lungs[2].fissures.data
    place = tuple(fissure[np.linalg.norm(fissure - (80, 10, 0), axis=1).argmin()])
    finding = nearest(detector.detect(as_scan(chest_phantom([Sphere(place, 7, 5)]))).findings, place)
    assert finding.pleura_distance_mm > 5 and {finding.lobe, finding.other_lobe} == {"LUL", "LLL"}
    assert "on a fissure" in finding.suggestions[0] and finding.lung_rads == "3"


def test_a_folder_of_five_bundles_gets_the_shipped_lobes(phantom_file, phantom_result, tmp_path):
    five = shutil.copytree(BUNDLES, tmp_path / "five", ignore=shutil.ignore_patterns(PARTS["lobes"]))
    assert Detector(bundles=five).detect(phantom_file) == phantom_result


@pytest.mark.parametrize("codes", [[0, 3, 4, 5, 1, 2], [0, 3, 2, 1, 4, 5], [0, 4, 5, 6, 7, 8]])
def test_lobes_in_another_order_are_refused(codes, phantom, phantom_file, tmp_path, capsys):
    lobes = torch.tensor(codes, dtype=torch.uint8)[made_up_lobes(phantom).data.long()]
    save(Volume(lobes, phantom.grid), tmp_path / "lobes" / "chest.nii")
    options = ["--annotations", table(tmp_path / "a.csv", HEADER, "chest"), "--lobe-masks", str(tmp_path / "lobes")]
    assert main(["prepare", str(phantom_file), *options, "-o", str(tmp_path / "out")]) == 1
    assert "labels 1 to 5 for RUL, RML, RLL, LUL, LLL" in capsys.readouterr().err
