"""Cutting a box into tiles of bounded size."""

import itertools
import math
from collections.abc import Iterator

from data_prep.geometry import Box


def tiles(box: Box, max_voxels: int, halo: int, multiple: int) -> Iterator[tuple[Box, Box]]:
    """Pairs of a tile and its core. The cores fill the box once, and a tile reaches `halo` beyond its core.

    No core is split once it is two halos wide, even if its tile is then over `max_voxels`.
    """
    sides, counts = [part.stop - part.start for part in box], [1, 1, 1]

    def core(axis: int) -> int:
        return math.ceil(sides[axis] / counts[axis] / multiple) * multiple

    def tile(axis: int) -> int:
        return min(sides[axis], core(axis) + halo * min(counts[axis] - 1, 2))

    while math.prod(map(tile, range(3))) > max_voxels and max(map(core, range(3))) > max(2 * halo, multiple):
        counts[max(range(3), key=core)] += 1
    lines = [
        [
            (slice(max(at - halo, part.start), min(at + step + halo, part.stop)), slice(at, min(at + step, part.stop)))
            for at in range(part.start, part.stop, step)
        ]
        for part, step in zip(box, map(core, range(3)), strict=True)
    ]
    for k, j, i in itertools.product(*lines):
        yield (k[0], j[0], i[0]), (k[1], j[1], i[1])
