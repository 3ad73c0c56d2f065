"""How well voxel values decide whether a lesion is still there, on synthetic lesions in a real pair of scans.

Lesions are inserted into pairs/elastix: in the parenchyma, on the pleura, and at the reference landmarks, which lie on
vessels. A landmark's true position in the follow-up is known. Any other is the registered one plus a random error.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from scipy import ndimage

from data_prep.annotations.tables import read_rows
from data_prep.geometry import Point, as_point, cube_bounds
from data_prep.phantom import paint_ellipsoid
from data_prep.reading.discovery import read_scan
from data_prep.reading.scan import Scan
from data_prep.volume import Volume
from nodule_cad import Candidate, Detector
from nodule_cad.clinical.density import PRESENT_FRACTION, assess_presence, measure_by_density
from nodule_cad.clinical.follow_up import MIN_LIKENESS
from nodule_cad.clinical.link import compute_exclusion_radius_mm
from nodule_cad.clinical.registration import LungImage, Registration

LESIONS = ((5, 30), (9, 30), (16, 30), (9, -550), (16, -550))  # Diameter in mm, and density in HU.
SCALES = {"resolved": 0.0, "halved": 0.5, "unchanged": 1.0, "grown": 1.2}
ERROR_SIGMA_MM = 1.0  # Per axis. The mean error is then 1.6 mm, as at the landmarks.


def insert_lesion(scan: Scan, center_lps_mm: Point, diameter_mm: float, density_hu: float) -> Scan:
    """Return a crop of `scan` about the lesion. Denser tissue, such as a vessel, shows through it."""
    crop = scan.volume.crop(scan.volume.grid.box_around(cube_bounds(center_lps_mm, 50)))
    hu = crop.data.float()
    if diameter_mm:
        paint_ellipsoid(hu, crop.grid, center_lps_mm, diameter_mm, density_hu)
    return replace(scan, volume=Volume(hu.maximum(crop.data.float()), crop.grid))


def sample_positions(
    site: str, diameter_mm: float, registration: Registration, directory: Path, rng: np.random.Generator
) -> Iterator[tuple[Point, Point]]:
    """Yield positions in the baseline, each with its true position in the follow-up."""
    if site == "perivascular":
        names = ("baseline", "followup")
        rows = read_rows(directory / "landmarks.csv", [f"{name}_{axis}" for name in names for axis in "xyz"])
        for index in rng.permutation(len(rows)):
            first, second = (as_point([rows[index].number(f"{name}_{axis}") for axis in "xyz"]) for name in names)
            yield first, second
        return
    image = registration.target
    depth_mm = ndimage.distance_transform_edt(image.channels[1].numpy() > 0, sampling=image.grid.spacing_kji_mm)
    min_mm, max_mm = (0.3 * diameter_mm, 0.3 * diameter_mm + 2) if site == "juxtapleural" else (diameter_mm, np.inf)
    for kji in rng.permutation(np.argwhere((depth_mm > min_mm) & (depth_mm <= max_mm))):
        position = as_point(image.grid.lps_from_kji(kji))
        yield position, as_point(registration.backward(position) + rng.normal(0, ERROR_SIGMA_MM, 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="the development data")
    parser.add_argument("--count", type=int, default=10, help="positions for each site and kind of lesion")
    parser.add_argument("--seed", type=int, default=1, help="the method was developed on 0")
    args = parser.parse_args()
    directory, pipeline, rng = args.images / "pairs" / "elastix", Detector().pipeline, np.random.default_rng(args.seed)
    scan, prior = (read_scan(directory / f"{name}.mha") for name in ("followup", "baseline"))
    images = (LungImage.of(item.volume, pipeline.search(item.volume).lungs) for item in (scan, prior))
    registration, growth_errors_mm = Registration.between(*images), []
    counts: dict[tuple[str, str], Counter[str]] = {}
    for site, (diameter_mm, density_hu) in product(("parenchymal", "perivascular", "juxtapleural"), LESIONS):
        positions = sample_positions(site, diameter_mm, registration, directory, rng)
        for _, (position, true_position) in zip(range(args.count), positions, strict=False):
            lesion = Candidate(center_lps_mm=position, diameter_mm=diameter_mm, probability=0)
            before, registered = (
                insert_lesion(prior, position, diameter_mm, density_hu),
                registration.backward(position),
            )
            is_clear = registration.likeness(registered, compute_exclusion_radius_mm(diameter_mm)) >= MIN_LIKENESS
            for change, scale in SCALES.items():
                after = insert_lesion(scan, true_position, diameter_mm * scale, density_hu)
                presence, outcome = assess_presence(lesion, before, after, registered), "not compared"
                if is_clear and presence.is_absent:
                    outcome = "gone"
                elif is_clear and presence.retained_fraction >= PRESENT_FRACTION:
                    after_mm = measure_by_density(after, replace(lesion, center_lps_mm=presence.position_lps_mm))
                    outcome = "measured" if after_mm else outcome
                    if after_mm and scale and (before_mm := measure_by_density(before, lesion)):
                        growth_errors_mm.append(after_mm - before_mm - diameter_mm * (scale - 1))
                counts.setdefault((change, site), Counter())[outcome] += 1
                if outcome == "gone" and scale:
                    print(f"gone: {change}, {site}, {diameter_mm} mm, {density_hu} HU")
    for (change, site), outcomes in sorted(counts.items()):
        print(f"{change}, {site}: {dict(sorted(outcomes.items()))}")
    quantiles_mm = np.quantile(growth_errors_mm, (0.025, 0.5, 0.975)).round(1)
    print(
        f"error of the measured change, 2.5th, 50th and 97.5th percentile of {len(growth_errors_mm)}: {quantiles_mm} mm"
    )


if __name__ == "__main__":
    main()
