"""How findings hold under shifts, thicker slices and noise, and follow-up with known growth."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date

import numpy as np
import torch
from development_data import Development

from data_prep.geometry import Grid
from data_prep.phantom import breathed
from data_prep.reading.scan import Scan
from data_prep.sampling.degrade import thicken
from data_prep.volume import Volume
from nodule_cad import Detector, Finding
from nodule_cad.scoring.statistics import counted, proportion

LOW_DOSE_NOISE_HU = 50
GROWTH = 1.4
THIN_SCANS = {"A042359": "COVID-19-NY-SBU-A042359", "Lung_Dx-A0126": "Lung_Dx-A0126"}


def altered(scan: Scan) -> Iterator[tuple[str, Volume]]:
    """A shift resamples the voxels within the same grid; moving only the header would change nothing."""
    volume, grid = scan.volume, scan.volume.grid
    for shift in (1, 2, 3):
        moved = Grid.from_steps(grid.shape, grid.lps_from_kji([0, 0, 0]) + shift, grid.kji_to_lps[:3, :3].T)
        yield "shifted by 1 to 3 mm", Volume(volume.resample(moved).short(), moved)
    thickness = 2.5 / grid.spacing_kji_mm[0]
    slices = Grid.covering(np.add(grid.bounds_lps_mm, (0, 0, 1)), (2.5, *grid.spacing_kji_mm[1:]))
    yield (
        "2.5 mm slices",
        Volume(Volume(thicken(volume.data.float(), max(thickness, 1), 0), grid).resample(slices).short(), slices),
    )
    noise = LOW_DOSE_NOISE_HU * torch.randn(grid.shape, generator=torch.Generator().manual_seed(0))
    yield "low dose", Volume((volume.data + noise).short(), grid)


def twin(lesion, findings: Sequence[Finding]) -> Finding | None:
    near = (f for f in findings if math.dist(lesion.center_lps_mm, f.center_lps_mm) < max(3, lesion.diameter_mm / 2))
    return next(near, None)


def compared(before: Sequence[Finding], after: Sequence[Finding]) -> dict[str, list[bool]]:
    """A finding that is gained counts against agreement as much as one that is lost."""
    pairs = [(old, twin(old, after)) for old in before]
    kept, gained = [new is not None for _, new in pairs], [new for new in after if not twin(new, before)]
    return {
        "findings kept": kept,
        "in both, of all": kept + [False] * len(gained),
        "volumes within 10%": [abs(new.volume_mm3 / old.volume_mm3 - 1) <= 0.1 for old, new in pairs if new],
    }


def stability(detector: Detector, scans: list[Scan], data: Development) -> None:
    flags = defaultdict(list)
    for scan in scans:
        before = detector.detect(scan).findings
        for name, volume in altered(scan):
            after = detector.detect(replace(scan, volume=volume)).findings
            found = [bool(twin(nodule, after)) for nodule in data.nodules.get(scan.id, [])]
            for figure, values in {**compared(before, after), "reference nodules": found}.items():
                flags[f"{name}, {figure}"] += values
    for name, values in flags.items():
        print(f"{name}: {counted(proportion(np.array(values)))}")


def real_thick_slices(detector: Detector, data: Development) -> None:
    """The scanners' own 5 mm reconstructions of two training scans."""
    for name, thin in THIN_SCANS.items():
        before = detector.detect(data.images / "unread" / thin).findings
        for folder in sorted((data.images / "pairs").glob(f"{name}-5mm-*")):
            after = detector.detect(folder).findings
            kept = sum(bool(twin(old, after)) for old in before)
            print(f"{folder.name}: {kept} of {len(before)} kept, {sum(not twin(new, before) for new in after)} gained")


def follow_up(detector: Detector, scans: list[Scan], data: Development) -> None:
    """The prior is the scan warped, with its first reference nodule shrunk."""
    others: Counter[str] = Counter()
    for scan in (scan for scan in scans if scan.id in data.nodules):
        nodule = data.nodules[scan.id][0]
        prior = breathed(scan.volume, [(nodule.center_lps_mm, nodule.diameter_mm, 1 / GROWTH)])
        result = detector.detect(scan, prior=replace(scan, volume=prior, study_date=date(1999, 6, 1), dicom=None))
        for finding in (*result.findings, *result.gone):
            if math.dist(finding.center_lps_mm, nodule.center_lps_mm) < nodule.diameter_mm / 2:
                ratio = finding.volume_mm3 / (finding.change.prior_volume_mm3 or math.nan)
                print(
                    f"{nodule.diameter_mm:.1f} mm, volume x{GROWTH**3:.2f}: {finding.change.status}, got x{ratio:.2f}"
                )
            elif math.dist(finding.center_lps_mm, nodule.center_lps_mm) > 2 * nodule.diameter_mm:  # Beyond the swell.
                others[finding.change.status] += 1
    print(f"unchanged findings: {dict(others)}")


def main() -> None:
    given = Development.parser(__doc__).parse_args()
    data, detector = Development(given.images, given.tables), Detector(bundles=given.bundles)
    stability(detector, scans := list(data.scans()), data)
    real_thick_slices(detector, data)
    follow_up(detector, scans, data)


if __name__ == "__main__":
    main()
