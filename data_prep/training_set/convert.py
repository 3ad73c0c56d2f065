"""Turning one annotated scan into a prepared case."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from data_prep.annotations import lidc
from data_prep.annotations.label_volumes import (
    checked_lobes,
    read_labels,
    read_nodule_labels,
    share_of_readers,
    sides_from_labels,
)
from data_prep.annotations.tables import Sphere
from data_prep.errors import InputError
from data_prep.geometry import Grid, as_point
from data_prep.lung_codes import is_lung, with_margin
from data_prep.reading.scan import Scan
from data_prep.reading.sources import Source, short_hash
from data_prep.training_set.cases import FORMAT_VERSION, Case
from data_prep.training_set.jobs import Job
from data_prep.training_set.lung_labels import derive_crop_region, derive_lungs, include_nodules
from data_prep.training_set.nodule_masks import paint_nodules

_LUNG_POINTS = 20_000


def convert(job: Job, finished: Path, staged: Path) -> Case:
    """Write the case under `staged`, unless it is already there or under `finished`, from the same input."""
    files = (job.labels, job.lung_mask, job.readings, job.reader_outlines, job.lobe_mask)
    extras = [Source("", path).fingerprint() for path in files if path]
    facts: tuple[object, ...] = (
        job.seriesuid,
        job.patient,
        job.split,
        job.is_crop,
        job.nodules,
        job.excluded,
        *job.rejected,
    )
    facts += tuple(job.label_names.items())
    fingerprint = short_hash(FORMAT_VERSION, job.source.fingerprint(), extras, facts)
    for folder in (finished, staged):
        with suppress(FileNotFoundError):
            if (case := Case.load(folder / job.source.id)).fingerprint == fingerprint:
                return case
    try:
        return _write(job, job.source.read(), staged / job.source.id, fingerprint)
    except InputError as error:
        raise InputError(f"{job.source.path}: {error}") from error


def _write(job: Job, scan: Scan, folder: Path, fingerprint: str) -> Case:
    nodules, excluded, outlines = list(job.nodules), list(job.excluded), []
    if job.readings and not job.is_crop:
        consensus = lidc.read_consensus(job.readings, scan.volume.grid)
        nodules += _apart_from(nodules, consensus.nodules)
        excluded += consensus.excluded
        outlines += consensus.outlines
    if job.labels:
        labelled, ignored = read_nodule_labels(job.labels, scan.volume.grid, job.label_names)
        excluded += ignored
        if not job.is_crop:  # A crop's mask shows its own nodule, though perhaps in pieces.
            nodules += _apart_from(nodules, [sphere for sphere, _ in labelled])
        outlines += [outline for _, outline in labelled]

    grid = Grid.covering(scan.volume.grid.bounds_lps_mm)
    image = scan.volume.resample(grid).round_().short().numpy()
    masks = np.zeros(grid.shape, np.uint8)
    drawn = share_of_readers(read_labels(job.reader_outlines, scan.volume.grid)) if job.reader_outlines else None
    outlined = paint_nodules(masks, grid, nodules, outlines, drawn)
    arrays = {"image": image, "nodules": masks}
    if job.lobe_mask:
        given = read_labels(job.lobe_mask, scan.volume.grid, merge_layers=True)
        arrays["lobes"] = checked_lobes(given.resample(grid, nearest=True).numpy())
    if job.is_crop:
        lungs, points = derive_crop_region(image, masks), np.argwhere(image[::3, ::3, ::3] < -400) * 3
    else:
        if job.lung_mask:
            given = read_labels(job.lung_mask, scan.volume.grid, merge_layers=True)
            lungs = sides_from_labels(given.resample(grid, nearest=True).numpy())
        else:
            lungs = derive_lungs(image)
        include_nodules(lungs, masks)
        lungs, points = with_margin(lungs, grid.spacing_kji_mm), np.argwhere(is_lung(lungs[::3, ::3, ::3])) * 3

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "case.json").unlink(missing_ok=True)  # It is written last, so it marks a complete case.
    points = np.random.default_rng(0).permutation(points)[:_LUNG_POINTS].astype(np.int16)
    for name, array in {**arrays, "lungs": lungs, "lung_points": points}.items():
        np.save(folder / f"{name}.npy", array)
    case = Case(
        folder=folder,
        seriesuid=job.seriesuid,
        patient=job.patient,
        split=job.split,
        fold=job.fold,
        is_crop=job.is_crop,
        shape=grid.shape,
        origin_lps_mm=as_point(grid.lps_from_kji([0, 0, 0])),
        slice_mm=scan.slice_mm,
        nodules=tuple(nodules),
        outlined=tuple(outlined),
        excluded=tuple(excluded),
        fingerprint=fingerprint,
        lungs_from="mask" if job.lung_mask else "thresholding",
        has_lobes="lobes" in arrays,
        rejected=tuple(job.rejected),
    )
    case.save()
    return case


def _apart_from(known: Sequence[Sphere], found: Sequence[Sphere]) -> list[Sphere]:
    """Those of `found` that are not among the known nodules."""

    def is_same(one: Sphere, other: Sphere) -> bool:
        return math.dist(one.center_lps_mm, other.center_lps_mm) < max(one.diameter_mm, other.diameter_mm) / 2

    return [sphere for sphere in found if not any(is_same(sphere, other) for other in known)]
