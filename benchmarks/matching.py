"""How well follow-up finds a place again: on breathing-like warps of the training scans, and on one real pair."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from development_data import Development
from scipy.spatial.transform import Rotation

from data_prep.annotations.tables import read_rows
from data_prep.geometry import Grid, as_point
from data_prep.reading.discovery import read_scan
from data_prep.sampling.degrade import thicken
from data_prep.volume import Volume
from nodule_cad import Detector
from nodule_cad.clinical.follow_up import MIN_LIKENESS
from nodule_cad.clinical.registration import LungImage, Registration

PLACES, MISSED_MM = 100, 5


def breath(lungs_lps_mm: np.ndarray, rng: np.random.Generator) -> Callable[[torch.Tensor], torch.Tensor]:
    """From a place of the made-up scan to that of the real one.

    The diaphragm moves by 20 to 45 mm, the chest widens and turns, the tissue shifts unevenly by some millimetres, and
    the lower lobes slide along the others.
    """
    low, high = torch.from_numpy(lungs_lps_mm).float()
    middle, depth_mm = (low + high) / 2, rng.choice([-1, 1]) * rng.uniform(20, 45)
    turn = torch.from_numpy(Rotation.from_rotvec(rng.uniform(-0.09, 0.09, 3)).as_matrix()).float()
    waves = torch.from_numpy(rng.normal(0, 1 / 35, (3, 8))).float()
    phases, heights = (torch.from_numpy(rng.normal(0, 1, shape)).float() for shape in (8, (8, 3)))

    def to_real(points: torch.Tensor) -> torch.Tensor:
        x, y, z = ((points - low) / (high - low)).unbind(-1)
        down = (1 - z).clamp(0, 1.15) ** 1.5
        moved = torch.stack([(x - 0.5) * 0.4, (y - 1) * 0.4, -down * (0.7 + 0.5 * y)], dim=-1) * depth_mm
        sliding = torch.tanh((y - z) * 30)[..., None] * torch.tensor([0, -1.5, -2.0])
        return (
            (points - middle) @ turn + middle + moved + sliding + 1.2 * torch.sin(points @ waves + 3 * phases) @ heights
        )

    return to_real


def second_scan(volume: Volume, to_real: Callable, bounds_lps_mm: np.ndarray, rng: np.random.Generator) -> Volume:
    """With its own noise, denser or lighter lungs, slices of up to 3 mm, and at times without the lung bases."""
    bounds = np.add(bounds_lps_mm, [[-40, -40, rng.choice([-50, -50, 80])], [40, 40, 25]])
    grid = Grid.covering(bounds, (1.5, 1.2, 1.2))
    places = to_real(torch.from_numpy(grid.points_lps_mm()).float())
    to_kji = torch.from_numpy(np.linalg.inv(volume.grid.kji_to_lps)).float()
    unit = (places @ to_kji[:3, :3].T + to_kji[:3, 3]) / (torch.tensor(volume.grid.shape) - 1) * 2 - 1
    hu = F.grid_sample(volume.data.float()[None, None], unit.flip(-1)[None], padding_mode="border", align_corners=True)
    hu = hu[0, 0] + (hu[0, 0] + 1000).clamp(0, 150) * (-hu[0, 0] / 850).clamp(0, 1) * rng.uniform(-0.3, 0.6)
    hu = thicken(hu, rng.uniform(1, 2), 0.5) + torch.from_numpy(rng.standard_normal(grid.shape, np.float32)) * 45
    return Volume(hu.short(), grid)


@dataclass
class Pair:
    source: LungImage
    target: LungImage
    places: np.ndarray
    truth: np.ndarray

    def errors(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Each place's error and likeness, and the seconds that the registration took."""
        began = time.perf_counter()
        registration = Registration.between(self.source, self.target)
        seconds, points = time.perf_counter() - began, list(map(as_point, self.places))
        errors = np.linalg.norm(np.array(list(map(registration.forward, points))) - self.truth, axis=1)
        return errors, np.array([registration.likeness(point, 5) for point in points]), seconds


def image_of(volume: Volume, detector: Detector) -> LungImage:
    return LungImage.of(volume, detector.pipeline.search(volume).lungs)


def warped_pairs(data: Development, detector: Detector, seed: int) -> Iterator[Pair]:
    rng = np.random.default_rng(seed)
    for scan in data.scans("train"):
        real = image_of(scan.volume, detector)
        to_real = breath(real.grid.bounds_lps_mm, rng)
        made = image_of(second_scan(scan.volume, to_real, real.grid.bounds_lps_mm, rng), detector)
        places = made.grid.lps_from_kji(rng.permutation(made.channels[1].nonzero().numpy())[: 2 * PLACES])
        truth = to_real(torch.from_numpy(places).float()).numpy()
        in_view = np.flatnonzero(real.scanned.contains(truth))[:PLACES]
        yield Pair(made, real, places[in_view], truth[in_view])


def real_pair(folder: Path, detector: Detector) -> Pair:
    names = ("followup", "baseline")
    rows = read_rows(folder / "landmarks.csv", [f"{name}_{axis}" for name in names for axis in "xyz"])
    points = (np.array([[row.number(f"{name}_{axis}") for axis in "xyz"] for row in rows]) for name in names)
    return Pair(*(image_of(read_scan(folder / f"{name}.mha").volume, detector) for name in names), *points)


def report(name: str, pairs: list[Pair]) -> None:
    *parts, seconds = zip(*(pair.errors() for pair in pairs), strict=True)
    errors, likeness = map(np.concatenate, parts)
    means = np.random.default_rng(0).choice(errors, (2000, len(errors))).mean(axis=1)
    missed, doubted = errors > MISSED_MM, likeness < MIN_LIKENESS
    print(
        f"{name}: mean {errors.mean():.2f} mm ({np.quantile(means, 0.025):.2f} to {np.quantile(means, 0.975):.2f}), "
        f"worst {errors.max():.1f}; of {len(errors)} places {missed.sum()} are over {MISSED_MM} mm off, "
        f"{doubted.sum()} are doubted, and {(missed & doubted).sum()} both; {np.median(seconds):.1f} s a pair"
    )


def main() -> None:
    parser = Development.parser(__doc__)
    parser.add_argument("--seed", type=int, default=1, help="for the warps. The method was developed on 0")
    given = parser.parse_args()
    data, detector = Development(given.images, given.tables), Detector()
    pairs = list(warped_pairs(data, detector, given.seed))
    report("warps", pairs)
    strangers = [Registration.between(one.target, other.target).usual_likeness for one, other in pairwise(pairs)]
    print(f"two people: {sum(value < MIN_LIKENESS / 2 for value in strangers)} of {len(strangers)} pairs are refused")
    report("pairs/elastix", [real_pair(given.images / "pairs" / "elastix", detector)])


if __name__ == "__main__":
    main()
