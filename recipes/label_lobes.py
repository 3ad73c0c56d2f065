"""Model-labelled lobes for the whole scans of prepared data, each with a picture to check it by."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from fissures import find_fissure
from PIL import Image
from skimage.segmentation import find_boundaries

from data_prep.geometry import bounding_box
from data_prep.lung_codes import LEFT, LOBES, RIGHT, is_lung
from data_prep.training_set.cases import Case, load_cases
from data_prep.volume import Volume
from data_prep.writing import write_nifti

TEST_PATIENTS = ("LIDC-IDRI-0009", "LIDC-IDRI-0010")  # They have public lobe masks.
LEAST_SEEN_CM2 = {RIGHT: 40, LEFT: 15}  # A lung that shows less of its fissures gets no labels.
WRONG_ON_THE_RIGHT = ("LIDC-IDRI-0004", "LIDC-IDRI-0006", "CPTAC-LSCC-C3N-00247")  # As their pictures show.
CLEAR_MM = 5  # The second fissure of a lung is not looked for this near the first.
TYPICAL_MIDDLE = 0.17  # The middle lobe's share of the right lung.
PLANES_A_LUNG = (0.2, 0.4, 0.6, 0.8)
PICTURE_MM = (320, 240)


class Split(NamedTuple):
    """`above_mm` is each voxel's height over the fissure, and NaN outside the region that was split."""

    above_mm: np.ndarray
    seen_cm2: float


def split(case: Case, region: np.ndarray, searched: np.ndarray, tilt_degrees: float, share_below: float) -> Split:
    lung, mask = (Volume(torch.from_numpy(one), case.grid) for one in (is_lung(case.array("lungs")), searched))
    surface = find_fissure(case.volume("image"), lung, mask, tilt_degrees, share_below)
    above_mm = np.full(case.shape, np.nan, np.float32)
    above_mm[region] = surface.above_mm(case.grid.lps_from_kji(np.argwhere(region)))
    return Split(above_mm, surface.seen_cm2)


def right_lobes(case: Case) -> tuple[np.ndarray, float]:
    """A surface tends to leave the oblique fissure for a clearer horizontal one, so either lobe is cut off first."""
    lung, options = case.array("lungs") == RIGHT, []
    for first in (split(case, lung, lung, tilt, 0.46) for tilt in (45, 60)):
        second = split(case, first.above_mm > 0, first.above_mm > CLEAR_MM, 0, 0.3)
        lobes = np.select([second.above_mm > 0, first.above_mm > 0, lung], [LOBES[n] for n in ("RUL", "RML", "RLL")])
        options.append((lobes, first.seen_cm2 + second.seen_cm2))
    first = split(case, lung, lung, 15, 0.64)
    second = split(case, first.above_mm <= 0, first.above_mm < -CLEAR_MM, 50, 0.72)
    lobes = np.select([first.above_mm > 0, second.above_mm > 0, lung], [LOBES[n] for n in ("RUL", "RML", "RLL")])
    options.append((lobes, first.seen_cm2 + second.seen_cm2))

    def merit(option: tuple[np.ndarray, float]) -> float:
        middle = (option[0] == LOBES["RML"]).sum() / lung.sum()
        return option[1] * np.exp(-0.15 * np.log(middle / TYPICAL_MIDDLE + 1e-3) ** 2)

    return max(options, key=merit)


def label(case: Case) -> tuple[np.ndarray, list[float]]:
    """The lobes, and the area over which fissures were seen in each lung."""
    lung = case.array("lungs") == LEFT
    (lobes, seen_cm2), left = right_lobes(case), split(case, lung, lung, 52, 0.47)
    lobes[lung] = np.where(left.above_mm[lung] > 0, LOBES["LUL"], LOBES["LLL"])
    return lobes.astype(np.uint8), [seen_cm2, left.seen_cm2]


def picture(case: Case, lobes: np.ndarray) -> Image.Image:
    """Sagittal planes through each lung. The borders are dotted, so that a fissure shows under them."""
    planes = []
    for side in (RIGHT, LEFT):
        box = bounding_box(case.array("lungs") == side)
        for share in PLANES_A_LUNG:
            plane = (*box[:2], round(box[2].start + share * (box[2].stop - box[2].start)))
            grey = np.interp(case.array("image")[plane], (-1000, -550), (0, 255)).astype(np.uint8)
            border = find_boundaries(lobes[plane], mode="inner") & ~find_boundaries(lobes[plane] > 0)
            border[:, np.arange(border.shape[1]) % 10 > 2] = False
            coloured = np.where(border[..., None], np.uint8([255, 40, 40]), grey[..., None])
            planes.append(np.array(Image.fromarray(coloured[::-1]).resize(PICTURE_MM[::-1])))
    return Image.fromarray(np.hstack(planes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prepared", type=Path)
    parser.add_argument("output", type=Path)
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    for case in load_cases(given.prepared):
        if not case.is_crop and case.patient not in TEST_PATIENTS:
            lobes, seen = label(case)
            picture(case, lobes).save(given.output / f"{case.patient}.png")
            print(f"{case.patient}: fissures seen over {np.round(seen)} cm2", flush=True)
            for side, area in zip((RIGHT, LEFT), seen, strict=True):
                if area < LEAST_SEEN_CM2[side] or (side == RIGHT and case.patient in WRONG_ON_THE_RIGHT):
                    lobes[case.array("lungs") == side] = 0
            if lobes.any():
                write_nifti(lobes, case.grid, given.output / f"{case.id}.nii.gz")


if __name__ == "__main__":
    main()
