"""Voxel by voxel: how a network's map agrees with the prepared masks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from data_prep.geometry import cube_bounds
from data_prep.lung_codes import LOBES, LOBES_OF, is_lung
from data_prep.reading.scan import Scan
from data_prep.training_set.cases import Case
from data_prep.volume import Volume
from nodule_cad.detection.marks import Mark
from nodule_cad.detection.pipeline import Pipeline
from nodule_cad.scoring.statistics import confusion, precision_recall, rates

_LEVELS = 100
_LUNG_LABELS = {
    "mask": "given lung masks",
    "thresholding": "lungs derived by thresholding, which are no true reference",
    "unknown": "prepared lungs, which come from thresholding unless masks were given",
}


@torch.inference_mode()
def overlap_figures(
    pipeline: Pipeline, preprocessed: Callable[[Scan], Volume], cases: Sequence[Case]
) -> dict[str, Any]:
    """Of the lungs, each lobe, the candidate map, or the outlines of the reference nodules, as the mode has it.

    A nodule without an outline was prepared as a sphere. That is no reference, so its voxels do not count.
    """
    counts, histograms, dice = np.zeros(4, int), np.zeros((2, _LEVELS + 1), int), []
    for case in cases:
        for share, actual in _maps(pipeline, preprocessed, case):
            counts += (own := confusion(share > 0.5, actual))
            levels = _LEVELS - (share * _LEVELS).astype(np.uint8)
            histograms += [np.bincount(levels[mask], minlength=_LEVELS + 1) for mask in (actual, ~actual)]
            dice += [rates(own)["dice"] or 0.0] if actual.any() else []
    curve = precision_recall(histograms[0], histograms[1], int(histograms[0].sum()))
    return {
        **rates(counts),
        "mean_dice": float(np.mean(dice)) if dice else None,
        "masks": len(dice),
        "reference": _reference(pipeline, cases),
        "precision_recall": curve,
    }


def _reference(pipeline: Pipeline, cases: Sequence[Case]) -> str:
    if pipeline.mode != "lungs":
        return "given lobes" if pipeline.mode == "lobes" else "given outlines"
    return " and ".join(sorted({_LUNG_LABELS[case.lungs_from] for case in cases if not case.is_crop}))


def _maps(
    pipeline: Pipeline, preprocessed: Callable[[Scan], Volume], case: Case
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if pipeline.mode == "lungs":
        if not case.is_crop and (lungs := pipeline.search(preprocessed(case.scan())).lungs):
            yield lungs.field.resample(case.grid, fill=0).abs().cpu().numpy(), is_lung(case.array("lungs"))
        return
    if pipeline.mode == "lobes":
        yield from _lobe_maps(pipeline, preprocessed(case.scan()), case)
        return
    search = pipeline.search(preprocessed(case.scan()), whole=True)
    spheres = [nodule for nodule, outlined in zip(case.nodules, case.outlined, strict=True) if not outlined]
    for nodule in (nodule for nodule in case.nodules[: 1 if case.is_crop else None] if nodule not in spheres):
        mark = Mark(nodule.center_lps_mm, nodule.diameter_mm)
        if pipeline.mode == "candidates":
            near = search.for_part("candidate").within(cube_bounds(mark.center_lps_mm, max(24.0, nodule.diameter_mm)))
            logits = pipeline.candidate_logits(near)
            share = Volume(logits.data.float().sigmoid(), logits.grid)
        else:
            share = pipeline.outline(search, mark)
        points, counts = share.grid.points_lps_mm(), np.ones(share.grid.shape, bool)
        for sphere in spheres:
            counts &= np.linalg.norm(points - sphere.center_lps_mm, axis=-1) > sphere.diameter_mm / 2 + 2
        yield share.numpy()[counts], case.volume("nodules").resample(share.grid, fill=0).numpy()[counts] > 127


def _lobe_maps(pipeline: Pipeline, volume: Volume, case: Case) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A lung without any label is left out."""
    search, given = pipeline.search(volume), case.array("lobes")
    lobes = pipeline.lobes(search)
    assert lobes and search.lungs
    ours = lobes.on(case.grid, search.lungs.on(case.grid))
    either = (ours > 0) | (given > 0)
    ours, given = ours[either], given[either]
    for names in LOBES_OF.values():
        if np.isin(given, labels := sorted({LOBES[name] for name in names})).any():
            yield from (((ours == label).astype(np.float32), given == label) for label in labels)
