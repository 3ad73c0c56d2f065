import math
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from support import BUNDLES, LIDC_NODULES, around_nodule, as_scan, assert_at, centers, nearest, rows, run_bundle

from data_prep.annotations.tables import Sphere, read_spheres
from data_prep.geometry import Grid
from data_prep.phantom import NODULES, chest_phantom, paint_ellipsoid
from data_prep.reading.discovery import read_scan
from data_prep.reading.volume_files import read_volume_file
from data_prep.sampling.degrade import thicken
from data_prep.volume import Volume
from nodule_cad import Detector, InputError, Result
from nodule_cad.detection import TorchRuntime
from nodule_cad.detection.marks import Mark
from nodule_cad.engines.chain import Chain, pipeline_config
from nodule_cad.scoring.detection import detection_figures
from nodule_cad.scoring.trials import Trial
from nodule_cad.store.configs import build
from nodule_cad.store.layout import PARTS, PIPELINE, WEIGHTS
from nodule_cad.tools.adopt import copy_bundles

PLACES = [nodule.center_lps_mm for nodule in NODULES]
COARSE = (2.0, 1.5, 1.5)


def test_the_phantoms_nodules_are_found_and_measured(phantom_result):
    assert len(phantom_result.findings) == 3 and not phantom_result.warnings
    for nodule in NODULES:
        finding = nearest(phantom_result.findings, nodule.center_lps_mm)
        assert math.dist(finding.center_lps_mm, nodule.center_lps_mm) < 1
        assert finding.diameter_mm == pytest.approx(nodule.diameter_mm, abs=1)
        assert (finding.side, finding.texture) == ("right" if nodule.center_lps_mm[0] < 0 else "left", "solid")
    assert phantom_result.lung_rads == "4A"
    assert Result.from_json(phantom_result.to_json()) == phantom_result


def test_the_three_nodules_of_lidc_0003_are_found(lidc):
    for place, diameter in LIDC_NODULES:
        finding = nearest(lidc.result.findings, place)
        assert math.dist(finding.center_lps_mm, place) < diameter / 4
        assert finding.diameter_mm == pytest.approx(diameter, rel=0.2)
    assert len(lidc.result.findings) <= 5 and not lidc.result.warnings


@pytest.mark.parametrize("mode", ["joint3d", "cascade"])
def test_each_mode_works_alone(mode, lidc):
    result = Detector(mode=mode).examine(lidc.scan).result
    assert_at([finding.center_lps_mm for finding in result.findings], [place for place, _ in LIDC_NODULES], 4)


def test_a_scan_without_nodules_is_category_1(detector):
    result = detector.examine(as_scan(chest_phantom([], spacing_kji_mm=COARSE))).result
    assert (result.findings, result.lung_rads) == ((), "1")
    assert all(part in result.recommendation for part in ("12 months", "mediastinum", "hila", "airways"))


@pytest.mark.parametrize("thickness_mm", [1, 2.5, 3, 5, 8])
def test_a_phantom_without_nodules_gives_none_at_any_thickness(thickness_mm, detector):
    thin = chest_phantom([], spacing_kji_mm=(1, 1.5, 1.5))
    blurred = Volume(thicken(thin.data.float(), thickness_mm, 0), thin.grid)
    slices = Grid.covering(thin.grid.bounds_lps_mm, (thickness_mm, 1.5, 1.5))
    assert detector.detect(as_scan(Volume(blurred.resample(slices).short(), slices))).findings == ()


def test_a_mass_on_the_pleura_is_reported_once_and_lies_in_the_lung(detector):
    mass = Sphere((92.0, 20.0, 0.0), 60.0)
    examined = detector.examine(as_scan(chest_phantom([mass], spacing_kji_mm=COARSE)))
    (finding,) = examined.result.findings
    assert math.dist(finding.center_lps_mm, mass.center_lps_mm) < 10 and finding.diameter_mm > 45
    assert finding.lung_rads == "4B"


@pytest.mark.parametrize(("apart_mm", "expected"), [(22, 1), (34, 2)])
def test_parts_of_one_mass_are_joined_though_a_bronchus_runs_between_them(apart_mm, expected):
    grid = Grid.centered(80, (0, 0, 0))
    hu, marks = torch.full(grid.shape, -850.0), [Mark((x * apart_mm / 2, 0.0, 0.0), 30.0) for x in (-1, 1)]
    for mark in marks:
        paint_ellipsoid(hu, grid, mark.center_lps_mm, mark.diameter_mm, 40)
    paint_ellipsoid(hu, grid, (0, 0, 0), 5, -950)
    fusion = Chain.of(pipeline_config(None)).pipeline.fusion
    assert len(fusion.join_split_masses(marks, Volume(hu, grid))) == expected


def test_masses_do_not_hide_a_small_nodule_in_the_same_lung():
    pipeline = Detector(mode="joint3d").pipeline
    stages = {**pipeline.stages, "detector": replace(pipeline.stages["detector"], max_proposals=30)}
    masses = [Sphere((-75.0, y, z), 32.0) for y in (-20.0, 35.0) for z in (-30.0, 15.0)]
    chest = chest_phantom([*masses, small := Sphere((-60.0, 10.0, 60.0), 6.0)], spacing_kji_mm=COARSE)
    few = replace(pipeline, stages=stages)
    marks = [mark for mark in few.marks(few.search(chest)) if mark.probability >= few.threshold]
    assert_at([mark.center_lps_mm for mark in marks], [lesion.center_lps_mm for lesion in (*masses, small)], 3)


def test_cut_lungs_make_an_exam_without_findings_incomplete(detector):
    lower_half = chest_phantom([], spacing_kji_mm=COARSE).crop((slice(0, 70), slice(None), slice(None)))
    result = detector.detect(as_scan(lower_half))
    assert (result.findings, result.lung_rads) == ((), "0") and "Part of the lungs" in result.warnings[0]


def test_thick_slices_are_in_the_result(detector):
    (warning,) = detector.detect(as_scan(chest_phantom(spacing_kji_mm=(5.0, 1.5, 1.5)))).warnings
    assert warning.startswith("The slices are 5 mm thick")


def test_a_round_field_of_view_that_cuts_the_lungs_is_noticed(detector, phantom):
    outside = torch.from_numpy(np.linalg.norm(phantom.grid.points_lps_mm()[0, ..., :2], axis=-1) > 105)
    result = detector.examine(as_scan(Volume(phantom.data.masked_fill(outside, -1024), phantom.grid))).result
    assert "Part of the lungs" in result.warnings[0] and result.lung_rads == "4A"


def test_air_in_a_shell_of_bone_is_not_lungs(detector, phantom):
    lungs = (phantom.data > -930) & (phantom.data < -400)
    shell = torch.nn.functional.max_pool3d(lungs[None].float(), 5, 1, 2)[0] > 0
    hollow = torch.where(lungs, phantom.data, torch.where(shell, 900, -1000)).short()
    with pytest.raises(InputError, match="no lungs are in view"):
        detector.examine(as_scan(Volume(hollow, phantom.grid)))


@pytest.mark.parametrize(("folder", "scans", "refused"), [("other", 12, 2), ("unread", 12, 0)])
def test_every_chest_of_the_odd_scans_is_read_and_the_head_phantom_is_refused(folder, scans, refused, data, tmp_path):
    if not (data / folder).is_dir():
        pytest.skip(f"{folder}/ was not unpacked")
    with pytest.raises(InputError) if refused else nullcontext():
        run_bundle(PARTS["lung"], "inference.json", dataset_dir=data / folder, output_dir=tmp_path)
    read = [row for row in rows(tmp_path / "scans.csv") if row["status"] != "skipped"]
    failures = [row for row in read if row["status"] != "ok"]
    assert (len(read), len(failures)) == (scans, refused)
    assert all("head-phantom" in row["source"] and "no lungs" in row["message"] for row in failures)


def proposals(pipeline, volume, tile_voxels):
    stage = replace(pipeline.stages["detector"], tile_voxels=tile_voxels, coarse_step_mm=None, second_stage=False)
    with torch.inference_mode():
        return stage.propose(pipeline.loaded["detector"], pipeline.search(volume, whole=True))


def test_tiled_and_whole_inference_agree(phantom):
    pipeline, volume = Detector(precision="fp32").pipeline, phantom.crop((slice(40, 80), slice(60, 140), slice(None)))
    whole, tiled = (proposals(pipeline, volume, voxels)[:5] for voxels in (10**8, 1_200_000))
    assert len(whole) >= 3
    for one, other in zip(whole, tiled, strict=True):
        assert (*one.center_lps_mm, one.detector) == pytest.approx((*other.center_lps_mm, other.detector), abs=0.01)


class Scarce(TorchRuntime):
    """A runtime whose device holds a third of the largest batch that each network has been given."""

    def __init__(self):
        self.failures = Counter()

    def load(self, network, device, dtype):
        loaded, largest = super().load(network, device, dtype), Counter()

        def run(batch):
            kind = (type(network).__name__, "tiles" if batch.ndim == 5 and batch.shape[-1] > 40 else "batches")
            largest[kind] = max(largest[kind], batch.numel())
            if 3 * batch.numel() > largest[kind] and (len(batch) > 1 or batch.numel() > 7_000_000):
                self.failures[kind] += 1
                raise torch.OutOfMemoryError
            return loaded.run(batch)

        return replace(loaded, run=run)


def test_every_stage_retries_smaller_when_memory_runs_out(detector, phantom):
    pipeline = replace(detector.pipeline, runtime=(scarce := Scarce()))
    marks = pipeline.marks(pipeline.search(phantom))
    assert_at([mark.center_lps_mm for mark in marks[:3]], PLACES, 2)
    marks = proposals(pipeline, phantom.crop((slice(35, 85), slice(None), slice(None))), 16_000_000)
    assert_at([mark.center_lps_mm for mark in marks], PLACES, 2)
    networks = ("LungUNet", "CandidateUNet", "DeterminerUNet", "JointDetector")
    assert scarce.failures.keys() == {("JointDetector", "tiles"), *((name, "batches") for name in networks)}


def test_the_composite_cpm_on_dev_keeps_its_floor(detector, lidc, data, tables):
    """With the one whole scan that every copy of the data has, it is rougher than the docs' figure."""
    nodules = read_spheres([tables / "luna16" / "annotations.csv"])[lidc.scan.id]
    excluded = read_spheres([tables / "luna16" / "annotations_excluded.csv"], excluded=True)[lidc.scan.id]
    trials = [Trial.run(detector.chain, lidc.scan, nodules, excluded)]
    assert trials[0].marks == lidc.result.candidates
    for index, crop in enumerate(row for row in rows(tables / "crops.csv") if row["split"] == "dev"):
        nodule = Sphere(tuple(*centers([crop])), float(crop["diameter_mm"]))
        scan = read_scan(data / "crops" / "dev" / f"{crop['name']}.mha")
        trials.append(Trial.run(detector.chain, scan, [nodule], [], (0, index)))
    figures = detection_figures(trials, detector.pipeline.threshold)
    assert figures["composite"]["composite_cpm"] >= 0.93 and figures["crops"]["sensitivity"]["all"]["count"] >= 110


@pytest.mark.parametrize("part", PARTS)
def test_each_bundle_runs_alone_on_a_raw_scan(part, phantom, phantom_file, tmp_path):
    run_bundle(PARTS[part], "inference.json", dataset_dir=phantom_file, output_dir=tmp_path)
    lungs, grid = read_volume_file(tmp_path / "chest" / "lungs.nii.gz")
    assert grid.kji_to_lps == pytest.approx(phantom.grid.kji_to_lps)
    assert lungs[tuple(np.rint(grid.kji_from_lps(PLACES)).astype(int).T)].tolist() == [1, 2, 1]
    assert (
        (tmp_path / "findings.csv").exists()
        == bool(rows(tmp_path / "scans.csv")[0]["lung_rads"])
        == (part[:3] == "det")
    )
    if part not in ("lung", "lobes"):
        assert_at(centers(rows(tmp_path / "candidates.csv")), PLACES, 2)


def test_whole_searches_a_crop(phantom):
    result = Detector(search_region="whole").examine(as_scan(around_nodule(phantom))).result
    assert_at([finding.center_lps_mm for finding in result.findings], PLACES[:1], 1)


DAMAGE = {
    "does not exist": lambda file: file.unlink(),
    "is corrupt": lambda file: file.write_bytes(file.read_bytes()[:9999]),
    "does not match": lambda file: file.write_bytes((BUNDLES / PARTS["lung"] / WEIGHTS).read_bytes()),
    "not a bare state dict": lambda file: torch.save({"model": torch.load(file, weights_only=True)}, file),
}


@pytest.mark.parametrize(("cause", "damage"), DAMAGE.items(), ids=DAMAGE)
def test_a_bad_checkpoint_is_an_error_and_never_random_weights(cause, damage, phantom_file, tmp_path):
    damage(copy_bundles(tmp_path) / PARTS["detector"] / WEIGHTS)
    with pytest.raises(InputError, match=cause):
        Detector(bundles=tmp_path)
    with pytest.raises(InputError, match=cause):
        run_bundle(PIPELINE, "inference.json", root=tmp_path, dataset_dir=phantom_file, output_dir=tmp_path / "out")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"treshold": 0.5}, "Did you mean 'threshold'"),
        ({"threshold": "high"}, "threshold is 'high'"),
        ({"threshold": 50}, "from 0 to 1"),
        ({"threshold": True}, "from 0 to 1"),
        ({"mode": "lungs"}, "fused, joint3d, cascade"),
        ({"outputs": ("tables", "pdf")}, "outputs is 'pdf'"),
        ({"device": "gpu"}, "device is 'gpu'"),
        ({"prior_date": "1.2.2020"}, "YYYY-MM-DD"),
        ({"dataset_dir": ""}, "dataset_dir is"),
    ],
)
def test_a_wrong_option_is_refused(option, message, phantom_file, tmp_path):
    with pytest.raises(InputError, match=message):
        run_bundle(PIPELINE, "inference.json", **{"dataset_dir": phantom_file, "output_dir": tmp_path, **option})


def test_a_new_inferer_reuses_the_networks_until_their_weights_change():
    """MONAI Label builds an inferer for every request, and keeps the network."""
    config = pipeline_config()
    network = Chain.of(config).network

    def assembled(**settings):
        return build(ConfigParser(config | settings), "inferer").pipeline(network)

    first = assembled()
    assert assembled() is first
    assert assembled(threshold=0.9).threshold == 0.9
    before = assembled().weights["detector"]
    with torch.no_grad():
        next(network.detector.parameters()).mul_(2)
    assert assembled().weights["detector"] != before
