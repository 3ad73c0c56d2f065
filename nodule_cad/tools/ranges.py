"""Measuring, on prepared data, the ranges with which a folder's networks run in 8-bit integers."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from custom_nets import int8
from data_prep.errors import InputError
from data_prep.geometry import cube_bounds
from data_prep.training_set.cases import Case, load_cases
from data_prep.volume import Volume
from nodule_cad.detection.finite import NonFiniteOutputError
from nodule_cad.detection.int8_runtime import read_ranges, write_ranges
from nodule_cad.detection.pipeline import PROPOSERS, Pipeline
from nodule_cad.engines.chain import Chain, pipeline_config
from nodule_cad.store.layout import PIPELINE, RANGES

FEWEST_NODULES = 30  # Fewer do not show how far the networks' values reach.
_MOST_NODULES, _MOST_SCANS, _REACH_MM = 200, 4, 24


def measure_ranges(bundles: Path, data: Path, device: str = "auto") -> list[str]:
    """For the weights that have none yet. Returns the networks that are left without, which run in floating point."""
    file, config = bundles / PIPELINE / RANGES, pipeline_config(bundles, device=device, precision="fp32", int8=False)
    pipeline, known, cases = Chain.of(config).pipeline, read_ranges(file), load_cases(data, "train")
    hashes = {part: pipeline.weights[part] for part in PROPOSERS}
    ranges = {name: known[name] for name in hashes.values() if name in known}
    is_enough = sum(len(case.nodules) for case in cases) >= FEWEST_NODULES and not all(c.is_crop for c in cases)
    for part, name in hashes.items():
        if name not in ranges and is_enough:
            ranges[name] = _ranges(pipeline, part, cases)
    if ranges != known:
        write_ranges(file, ranges)
    return [part for part, name in hashes.items() if name not in ranges]


@torch.inference_mode()
def _ranges(pipeline: Pipeline, part: str, cases: Sequence[Case]) -> int8.Ranges:
    with int8.recording(pipeline.loaded[part].module) as ranges:
        for volume, is_crop in _samples(cases):
            try:
                search = pipeline.search(volume, whole=is_crop)
            except NonFiniteOutputError:
                raise
            except InputError:  # The scan shows no lungs.
                continue
            pipeline.proposals(search, part)
    return ranges


def _samples(cases: Sequence[Case]) -> Iterator[tuple[Volume, bool]]:
    """A few whole scans, and cubes about many nodules."""
    rng, scans = np.random.default_rng(0), [case for case in cases if not case.is_crop]
    nodules = [(case, nodule) for case in cases for nodule in case.nodules[: 1 if case.is_crop else None]]
    for index in rng.permutation(len(scans))[:_MOST_SCANS]:
        yield scans[index].volume("image"), False
    for case, nodule in (nodules[index] for index in rng.permutation(len(nodules))[:_MOST_NODULES]):
        yield case.volume("image").crop(case.grid.box_around(cube_bounds(nodule.center_lps_mm, _REACH_MM))), True
