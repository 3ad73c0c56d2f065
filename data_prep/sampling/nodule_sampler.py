"""Patches for the three networks that look for nodules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from data_prep.geometry import as_shape
from data_prep.sampling.cutout import Cutout
from data_prep.sampling.draft import Data, Draft
from data_prep.sampling.hard_places import Place
from data_prep.sampling.stock import LARGEST_VOXELS, MASS_FROM_MM, SMALLEST_MM, Stock
from data_prep.sampling.warp import Warp

# Whole scans are cut to the size of a crop too. Otherwise the edge of the data would give the crops' nodules away.
_CROP_SIDE = 50
_REJECTED_SHARE = 0.05  # Of the hard places, for each rejection. With more, nodules that look like it score lower too.
_TYPICAL_MM = 5.0  # Most excluded findings have no size of their own.


@dataclass(frozen=True)
class _Site:
    case: int
    kji: np.ndarray
    diameter_mm: float
    step: int = 1
    insert: bool = False
    replayed: Place | None = None


@dataclass(frozen=True, kw_only=True)
class NoduleSampler:
    """`shares` gives how often a patch is about each of these, or about a random place where there is none:

    - `nodule`, `mass`: an annotated one, at 1 mm or at `coarse_step_mm`;
    - `inserted`, `inserted_mass`: one blended into another lung;
    - `hard`: a recent false positive, or a finding that a reader rejected;
    - `doubtful`: an excluded finding, which counts neither way and teaches only consistency;
    - `random`, `random_coarse`: any place in the lungs.

    `maps` may name `nodules`, which becomes the label, and then `region`, the lungs with their margin.
    """

    shape: Sequence[int]
    shares: Mapping[str, float]
    coarse_step_mm: int = 3
    maps: Sequence[str] = ()

    def draw(self, stock: Stock, rng: np.random.Generator) -> Draft:
        site = self._site(stock, rng)
        side = max(_CROP_SIDE, int(1.25 * max(self.shape)) if max(self.shape) > _CROP_SIDE else 0)
        cutout = Cutout.around(stock.cases[site.case], site.kji, side, site.step, with_mask=bool(self.maps))
        return Draft(
            stock=stock,
            rng=rng,
            case=site.case,
            cutout=cutout,
            focus=cutout.from_case(site.kji),
            diameter=site.diameter_mm / site.step,
            maps=self.maps,
            wants_lesion=site.insert,
            replayed=site.replayed,
        )

    def _site(self, stock: Stock, rng: np.random.Generator) -> _Site:
        limits = np.cumsum(list(self.shares.values()))
        kind = list(self.shares)[int(np.searchsorted(limits, rng.random() * limits[-1]))]
        if kind == "hard" and stock.rejected and rng.random() < min(_REJECTED_SHARE * len(stock.rejected), 0.5):
            case, struck = stock.rejected[rng.integers(len(stock.rejected))]
            step = self.coarse_step_mm if struck.diameter_mm > LARGEST_VOXELS else 1
            return _Site(case, stock.cases[case].grid.kji_from_lps(struck.center_lps_mm), struck.diameter_mm, step)
        if kind == "hard" and len(stock.hard):
            place = stock.hard.draw(rng)
            return _Site(place.case, np.array(place[2:5]), place.diameter_mm, place.step, replayed=place)
        if listed := {"nodule": stock.nodules, "mass": stock.masses}.get(kind):
            case, number = listed[rng.integers(len(listed))]
            nodule = stock.cases[case].nodules[number]
            step = self.coarse_step_mm if kind == "mass" or nodule.diameter_mm > LARGEST_VOXELS else 1
            return _Site(case, stock.cases[case].grid.kji_from_lps(nodule.center_lps_mm), nodule.diameter_mm, step)
        if kind == "doubtful" and stock.doubtful:
            case, number = stock.doubtful[rng.integers(len(stock.doubtful))]
            finding = stock.cases[case].excluded[number]
            center = stock.cases[case].grid.kji_from_lps(finding.center_lps_mm)
            return _Site(case, center, min(finding.diameter_mm, _TYPICAL_MM))
        coarse = kind in ("inserted_mass", "random_coarse") and bool(stock.scans)
        in_scan = stock.scans and (coarse or rng.random() < 0.65)
        case = stock.scans[rng.integers(len(stock.scans))] if in_scan else int(rng.integers(len(stock.cases)))
        diameter = 1.15 * MASS_FROM_MM * 3.8 ** rng.random() if coarse else 4 * 3 ** rng.random()
        step = self.coarse_step_mm if coarse else 1
        return _Site(case, stock.lung_point(rng, case), diameter, step, insert=kind.startswith("inserted"))


@dataclass(frozen=True, kw_only=True)
class WarpAboutPlaced:
    """Scales by a factor in `scale`, flips and may `rotate`. The place lands within `shift` of a side from the middle.

    With `nodule_voxels`, the patch is instead a slab in any plane about a candidate, zoomed out until the candidate is
    no wider than that. The share `off_center` of those slabs pass beside its middle, to teach outlines.
    """

    shape: Sequence[int]
    scale: Sequence[float]
    shift: float = 0.0
    rotate: bool = True
    nodule_voxels: float | None = None
    off_center: float = 0.3

    def __call__(self, data: Data) -> Data:
        draft = Draft.of(data)
        rng = draft.view_rng
        if self.nodule_voxels:  # A candidate's centre and size are only estimates.
            draft.diameter *= np.exp(rng.normal(0, 0.2))
            draft.focus = draft.focus + rng.normal(0, 0.3 + 0.04 * draft.diameter, 3)
        return {**data, **draft.warped(self._warp(rng, draft.focus, draft.diameter))}

    def _warp(self, rng: np.random.Generator, focus: np.ndarray, diameter: float) -> Warp:
        shape = np.array(self.shape)
        at = (shape - 1) / 2 + rng.uniform(-1, 1, 3) * self.shift * shape * (1 if rng.random() < 0.25 else 0.5)
        zoom, order = 1.0, (0, 1, 2)
        if self.nodule_voxels:
            zoom = max(1.0, diameter / self.nodule_voxels)
            at[0] += (rng.random() < self.off_center) * rng.uniform(-1, 1) * (0.6 * diameter / zoom + 1)
        if self.nodule_voxels or (self.rotate and rng.random() < 0.15):
            order = tuple(rng.permutation(3).tolist())
        flips = rng.choice([-1.0, 1.0], 3)
        if self.rotate and zoom == 1 and rng.random() < 0.15:  # As sharp as a scan is at inference.
            quarter = rng.integers(2) * np.pi / 2
            return Warp(
                as_shape(shape), focus, at + _to_whole(focus, at, flips, quarter, order), flips, quarter, 0, order
            )
        step = min(np.exp(-rng.uniform(*np.log(self.scale))), max(1.0, diameter / SMALLEST_MM))
        if not self.rotate:
            return Warp(as_shape(shape), focus, at, flips * step * zoom, order=order)
        steps = flips * step * zoom * np.exp(rng.uniform(-0.08, 0.08, 3))
        tilt = rng.choice([0, 0.35, 0.8], p=[0.4, 0.35, 0.25]) * rng.uniform(-1, 1)
        return Warp(as_shape(shape), focus, at, steps, rng.uniform(0, 2 * np.pi), tilt, order)


def _to_whole(focus: np.ndarray, at: np.ndarray, flips: np.ndarray, spin: float, order: tuple[int, ...]) -> np.ndarray:
    """The small shift that puts output voxels exactly on source voxels."""
    matrix = Warp((1, 1, 1), focus, at, flips, spin, 0, order).to_source
    return matrix[:3, :3].T @ (matrix[:3, 3] - np.rint(matrix[:3, 3]))
