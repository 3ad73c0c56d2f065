"""A screening team's day, as whole processes: a cohort, one more visit, the archive, odd scans and a huge folder."""

import argparse
import socket
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pydicom
from processes import cost
from pydicom.uid import JPEGLSLossless, generate_uid

from data_prep.phantom import breathed, paint_ellipsoid
from data_prep.reading.discovery import find_one
from data_prep.volume import Volume
from data_prep.writing import write_nifti
from nodule_cad import Detector
from nodule_cad.engines.scan_job import ScanJob
from nodule_cad.tools.orthanc import fill, running
from nodule_cad.writers.tables import write_csv

PARTS = ("cohort", "archive", "odd", "resume")


def run(name: str, *arguments: object) -> None:
    print(f"{name}: {cost(['-m', 'nodule_cad', *arguments])}", flush=True)


def cohort(series: Path, folder: Path, patients: int) -> None:
    """Every patient has the same two scans: the series, and a warp of it. None is taken for a repeat."""
    volume = find_one(series).read().volume
    visits = {2023: breathed(volume), 2024: volume, 2025: breathed(breathed(volume))}
    for year, visit in visits.items():
        write_nifti(visit.numpy(), visit.grid, folder / f"{year}.nii.gz")
        (folder / str(year)).mkdir()
        for patient in range(patients if year < 2025 else 1):
            (folder / str(year) / f"{patient}-{year}.nii.gz").hardlink_to(folder / f"{year}.nii.gz")
    rows = ([f"{patient}-{year}", f"P{patient}", f"{year}-01-01"] for patient in range(patients) for year in visits)
    write_csv(folder / "patients.csv", ("seriesuid", "patient", "date"), rows)
    options = ("--follow-up", "--patients", folder / "patients.csv", "-o", folder / "out")
    run(f"{patients} patients of two visits", "detect", folder / "2023", folder / "2024", *options)
    run("one more visit", "detect", folder / "2025", *options)


def archive(series: Path, folder: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    run("from files", "detect", series, "-o", folder / "files")
    with running(folder / "orthanc", port) as orthanc:
        fill(orthanc.url, [series])
        run("from the archive and back", "pacs", orthanc.url, "--send", "-o", folder / "archive")


def odd(series: Path, folder: Path, detector: Detector) -> None:
    (folder / "jpeg-ls").mkdir()
    for index, file in enumerate(find_one(series).files):
        image = pydicom.dcmread(file.path)
        image.compress(JPEGLSLossless)
        image.SOPInstanceUID = generate_uid()
        image.save_as(folder / "jpeg-ls" / f"{index}.dcm")
    run("JPEG-LS", "detect", folder / "jpeg-ls", "-o", "out")
    examined = detector.examine(series)
    lungs, hu, grid = examined.lung_mask(), examined.scan.volume.data.float(), examined.scan.volume.grid
    for place in np.random.default_rng(0).permutation(np.argwhere(lungs[::8, ::28, ::28]))[:130]:
        paint_ellipsoid(hu, grid, grid.lps_from_kji(place * (8, 28, 28)), 8, 40)
    write_nifti(Volume(hu.short(), grid).numpy(), grid, folder / "many.nii.gz")
    run("100 findings", "detect", folder / "many.nii.gz", "-o", "out")


def resume(series: Path, folder: Path, detector: Detector, count: int = 10_000) -> None:
    """To fill the folder in minutes, every scan is given the series' result. The run that is timed is a real one."""
    examined = detector.examine(series)
    (folder / "scans").mkdir()
    for number in range(count):
        (folder / "scans" / f"{number}.nii").write_bytes(bytes(400))

    def canned(_: ScanJob, entry, *__) -> dict:
        result = replace(examined.result, seriesuid=entry.id, patient=entry.patient)
        return {"examined": replace(examined, result=result), "scan": examined.scan, "unread": {}, "pred": None}

    with patch.object(ScanJob, "examine", canned):
        detector.run(folder / "scans", folder / "large", follow_up=True)
    run(f"resuming {count} finished scans", "detect", folder / "scans", "-o", folder / "large")
    run("adding one to them", "detect", series, "-o", folder / "large")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", type=Path, help="a folder with one DICOM series")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--patients", type=int, default=100)
    given = parser.parse_args()
    series, detector = given.series.absolute(), Detector()
    parts = {
        "cohort": (cohort, given.patients),
        "archive": (archive,),
        "odd": (odd, detector),
        "resume": (resume, detector),
    }
    for part, *more in map(parts.get, given.only):
        with tempfile.TemporaryDirectory() as folder:
            part(series, Path(folder), *more)


if __name__ == "__main__":
    main()
