"""The transforms that every network's training shares."""

from dataclasses import dataclass

import numpy as np

from data_prep.sampling.cutout import Cutout
from data_prep.sampling.degrade import degrade
from data_prep.sampling.draft import Data, Draft
from data_prep.sampling.irregular import made_irregular
from data_prep.sampling.stock import SMALLEST_MM
from data_prep.volume import normalize


@dataclass(frozen=True, kw_only=True)
class InsertLesiond:
    """Where the sampler asks for one, blends a real nodule, a made-up one or a mass into the lung.

    The share `irregular` are lobed, drawn out or spiculated, or have a cavity.
    """

    irregular: float = 0.0

    def __call__(self, data: Data) -> Data:
        draft = Draft.of(data)
        if not draft.wants_lesion:
            return data
        cutout, rng = draft.cutout, draft.rng
        lesion = draft.stock.lesion(rng) if cutout.step == 1 else draft.stock.mass(rng, draft.diameter)
        if self.irregular and rng.random() < self.irregular:
            lesion = made_irregular(lesion, rng, fine=cutout.step == 1)
        sphere = lesion.blend(cutout, _clearest_near(cutout, draft.focus, max(2, len(lesion.mask) // 5), rng))
        center, diameter = sphere[:3], sphere[3]
        if diameter >= SMALLEST_MM:
            cutout.nodules = np.vstack([cutout.nodules, sphere])
            draft.focus, draft.diameter = center, diameter
        else:
            cutout.ignored = np.vstack([cutout.ignored, sphere])
        return data


@dataclass(frozen=True, kw_only=True)
class SimulateScannerd:
    """Noise, another kernel, and slices of up to `thickest_mm`, or twice that in a coarse view. None is off."""

    thickest_mm: float | None

    def __call__(self, data: Data) -> Data:
        draft = Draft.of(data)
        if self.thickest_mm:
            step = draft.cutout.step
            draft.cutout.hu = degrade(draft.cutout.hu, draft.view_rng, step, self.thickest_mm * (1 if step == 1 else 2))
        return data


class LungWindowd:
    """From Hounsfield units to what the networks see in inference too: -1200 to 600 as 0 to 1."""

    def __call__(self, data: Data) -> Data:
        return {**data, "image": normalize(data["image"])}


def _clearest_near(cutout: Cutout, point: np.ndarray, reach: int, rng: np.random.Generator) -> np.ndarray:
    """Of a few places close by, the one with the most air, so that an inserted lesion is not hidden in a vessel."""
    tries = np.rint(point + rng.uniform(-reach, reach, (4, 3))).clip(0, np.array(cutout.hu.shape) - 1).astype(int)
    hu = cutout.hu.numpy()
    return min(tries, key=lambda at: hu[tuple(slice(max(n - reach, 0), n + reach + 1) for n in at)].mean())
