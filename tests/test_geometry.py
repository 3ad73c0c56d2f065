import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from custom_nets.joint3d.boxes import anchors_at, decode, encode, iou, suppress
from custom_nets.joint3d.roi_pool import roi_max_pool
from data_prep.geometry import Grid, lps_from_ras
from data_prep.sampling.warp import Warp
from data_prep.volume import Volume
from nodule_cad.detection.tiles import tiles

seeds = pytest.mark.parametrize("seed", range(12))


def random_grid(rng, oblique):
    turn = Rotation.random(None, rng).as_matrix() if oblique else np.eye(3)[rng.permutation(3)]
    steps = turn * (rng.uniform(0.6, 2.5, 3) * rng.choice([-1, 1], 3))[:, None]
    return Grid.from_steps(rng.integers(14, 22, 3), rng.uniform(-200, 200, 3), steps)


@seeds
def test_indices_lps_and_ras_agree(seed):
    rng = np.random.default_rng(seed)
    grid, kji = random_grid(rng, oblique=True), rng.uniform(0, 10, 3)
    lps = grid.lps_from_kji(kji)
    assert grid.kji_from_lps(lps) == pytest.approx(kji)
    assert lps_from_ras((grid.ijk_to_ras @ [*kji[::-1], 1])[:3]) == pytest.approx(lps)
    assert Grid.from_nifti(grid.shape[::-1], grid.ijk_to_ras).lps_from_kji(kji) == pytest.approx(lps)
    assert grid.crop((slice(2, 9), slice(3, 9, 2), slice(None))).lps_from_kji([1, 1, 1]) == pytest.approx(
        grid.lps_from_kji([3, 5, 1])
    )


@seeds
@pytest.mark.parametrize("oblique", [False, True])
def test_resampling_keeps_a_linear_field_in_place(seed, oblique):
    rng = np.random.default_rng(seed)
    grid, slope = random_grid(rng, oblique), rng.normal(size=3)
    volume = Volume(torch.from_numpy(grid.points_lps_mm() @ slope).float(), grid)
    target = Grid.centered(5, grid.bounds_lps_mm.mean(axis=0), 0.7)
    assert volume.resample(target).numpy() == pytest.approx(target.points_lps_mm() @ slope, abs=0.01)
    assert (volume.resample(Grid.centered(2, grid.bounds_lps_mm[1] + 9), fill=-7) == -7).all()


@seeds
def test_snapping_lands_on_voxels_whichever_way_they_are_stored(seed):
    rng = np.random.default_rng(seed)
    source = Grid.axial(20, rng.uniform(-50, 50, 3))
    flipped = source.crop((slice(None, None, -1),) * 3)
    grid = Grid.centered(4, source.lps_from_kji(rng.choice([9, 9.5, 9.2], 3)))
    snapped = grid.snapped_to(source)
    kji = source.kji_from_lps(snapped.points_lps_mm())
    assert kji == pytest.approx(np.rint(kji))
    assert np.abs(snapped.kji_to_lps - grid.kji_to_lps).max() <= 0.501
    assert grid.snapped_to(flipped).kji_to_lps == pytest.approx(snapped.kji_to_lps)


@seeds
def test_a_warp_moves_voxels_and_labels_alike(seed):
    rng = np.random.default_rng(seed)
    center = rng.uniform(22, 28, 3)
    blob = np.exp(-((np.moveaxis(np.indices((50,) * 3), 0, -1) - center) ** 2).sum(-1) / 8)
    steps = rng.uniform(0.8, 1.2, 3) * rng.choice([-1, 1], 3)
    warp = Warp(
        (30, 32, 34),
        center + rng.normal(size=3),
        rng.uniform(13, 18, 3),
        steps,
        *rng.uniform(-1, 1, 2),
        tuple(rng.permutation(3)),
    )
    moved = warp.apply(torch.from_numpy(blob).float()).numpy()
    centroid = (np.indices(moved.shape) * moved).sum(axis=(1, 2, 3)) / moved.sum()
    assert centroid == pytest.approx((np.linalg.inv(warp.to_source) @ [*center, 1])[:3], abs=0.05)


@seeds
def test_box_coding_is_eq_2_and_inverts(seed):
    boxes, anchors = torch.rand(2, 30, 4, generator=torch.Generator().manual_seed(seed)) * 27 + 3
    offsets = encode(boxes, anchors)
    assert offsets[0, 1] == pytest.approx((boxes[0, 1] - anchors[0, 1]) / anchors[0, 3])
    assert offsets[0, 3] == pytest.approx((boxes[0, 3] / anchors[0, 3]).log())
    torch.testing.assert_close(decode(offsets, anchors), boxes)
    overlap = iou(boxes, boxes)
    torch.testing.assert_close(overlap, overlap.T)
    torch.testing.assert_close(overlap.diag(), torch.ones(30))
    kept = suppress(boxes, 0.1)
    assert overlap[kept][:, kept].triu(1).max() <= 0.1 < overlap[:, kept].amax(1).min()


def test_anchors_and_overlap_by_hand():
    assert anchors_at(torch.tensor([0, 11]), (2, 2, 2), torch.tensor([3.0, 5.0])).tolist() == [
        [1.5, 1.5, 1.5, 3],
        [5.5, 1.5, 5.5, 5],
    ]
    others = torch.tensor([[0.0, 0, 2, 4], [0, 0, 0, 2], [9, 0, 0, 4]])
    assert iou(torch.tensor([[0.0, 0, 0, 4]]), others)[0].tolist() == pytest.approx([1 / 3, 1 / 8, 0])


@pytest.mark.parametrize("cells", [1, 3, 4, 7])
def test_roi_pooling_equals_adaptive_max_pooling(cells):
    features = torch.randn(2, 3, 10, 10, 10, generator=torch.Generator().manual_seed(cells))
    box = torch.tensor([[4 * (start + cells / 2) - 0.5 for start in (1, 2, 3)] + [4 * cells]])
    expected = torch.nn.functional.adaptive_max_pool3d(features[1, :, 1 : 1 + cells, 2 : 2 + cells, 3 : 3 + cells], 4)
    torch.testing.assert_close(roi_max_pool(features, box, torch.tensor([1]), 4)[0], expected.flatten(1).T)


@seeds
def test_tile_cores_fill_the_box_once(seed):
    box = tuple(slice(8, 8 + 8 * int(side)) for side in np.random.default_rng(seed).integers(1, 16, 3))
    count = np.zeros((140,) * 3, int)
    for tile, core in tiles(box, 60_000, halo=8, multiple=8):
        count[core] += 1
        assert count[tile].size <= 60_000
    assert (count[box] == 1).all() and count.sum() == count[box].size
