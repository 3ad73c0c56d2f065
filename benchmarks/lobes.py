"""The lobes against the public masks of LIDC-IDRI-0009 and 0010, how often a sure lobe is right, and their time."""

import time

import numpy as np
from development_data import Development

from data_prep.lung_codes import LOBES
from data_prep.reading.discovery import read_scan
from nodule_cad import Detector
from nodule_cad.scoring.statistics import confusion, counted, proportion, rates

PLACES = 1000


def main() -> None:
    given = Development.parser(__doc__).parse_args()
    data, detector = Development(given.images, given.tables), Detector(bundles=given.bundles)
    for patient in ("LIDC-IDRI-0009", "LIDC-IDRI-0010"):
        scan = read_scan(given.images / "scans" / patient)
        examined, theirs = detector.examine(scan), data.lobes(scan)
        ours, lungs = examined.lobe_mask(), examined.lung_mask()
        dice = {name: rates(confusion(ours == label, theirs == label))["dice"] for name, label in LOBES.items()}
        print(f"{patient}: mean Dice {np.mean(list(dice.values())):.3f};", *(f"{n} {d:.3f}" for n, d in dice.items()))

        right = {"sure": [], "near a fissure": [], "with its other lobe": []}
        for kji in np.random.default_rng(0).choice(np.argwhere((lungs > 0) & (theirs > 0)), PLACES):
            lobe, other, _ = examined.lobes.locate(scan.volume.grid.lps_from_kji([kji]), int(lungs[tuple(kji)]))
            right["near a fissure" if other else "sure"].append(LOBES[lobe] == theirs[tuple(kji)])
            right["with its other lobe"].append(theirs[tuple(kji)] in (LOBES[lobe], LOBES.get(other)))
        for name, flags in right.items():
            print(f"  random places, {name}: right {counted(proportion(np.array(flags)))}")

        began = time.perf_counter()
        marked = detector.chain(scan)["measured"].marked
        searched = time.perf_counter()
        marked.pipeline.lobes(marked.search).on(scan.volume.grid, lungs)
        print(
            f"  lobes and their mask {time.perf_counter() - searched:.2f} s, the whole search {searched - began:.2f} s"
        )


if __name__ == "__main__":
    main()
