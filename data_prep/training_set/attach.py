"""Giving each scan its annotations. None is dropped without a word, since its nodule would train as a negative."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from data_prep.annotations import lidc, tables
from data_prep.annotations.ids import by_known_id, match_ids
from data_prep.annotations.label_metadata import read_label_names, read_markup_boxes
from data_prep.annotations.tables import Sphere
from data_prep.annotations.unused import report_unused
from data_prep.errors import InputError, some
from data_prep.reading.volume_files import volume_name
from data_prep.training_set.jobs import Inputs, Job
from data_prep.training_set.label_matching import find_label_files, match_label_files

_WHAT_AN_ID_IS = "An id is the SeriesInstanceUID, or the file name without its extension."


def attach_readings(jobs: Sequence[Job], roots: Sequence[Path]) -> None:
    """LIDC's XML, from anywhere under the roots or beside a root that is a file."""
    listings = (root.rglob("*") if root.is_dir() else root.parent.glob("*") for root in roots)
    files = sorted(path for listing in listings for path in listing if path.suffix.lower() == ".xml" and path.is_file())
    readings: dict[str, Path] = {}
    for path in files:
        if series := lidc.series_of(path):
            if readings.get(series, path) != path:
                report_unused(f"{readings[series]} is unused, because {path} annotates the same series.")
            readings[series] = path
    matches = match_ids(readings, (job.seriesuid for job in jobs))
    by_scan = {scan: readings[series] for series, scan in matches.items()}
    unmatched = {path.parent: path for series, path in readings.items() if series not in matches}
    for job in jobs:
        job.readings = by_scan.get(job.seriesuid)
        if not job.readings and job.source.files and job.source.path in unmatched:
            raise InputError(
                f"{unmatched[job.source.path]} is about another series than the one beside it, as after anonymising. "
                "Correct its SeriesInstanceUid, or move it away."
            )


def attach_nodule_labels(jobs: Sequence[Job], directory: Path) -> list[Job]:
    """Give each job its label volume, DICOM SEG or box list from `directory`, and return the jobs that have none."""
    files = find_label_files(directory, volumes_only=False)
    matches = match_label_files([job.source for job in jobs], files, directory)
    for job in jobs:
        if path := matches.get(job.source.id):
            if job.labels and job.labels != path:
                report_unused(f"{job.labels} is unused, because {path} labels the same scan.")
            if path.suffix.lower() == ".json":
                job.labels, job.listed, job.nodules = None, True, job.nodules + read_markup_boxes(path)
            else:
                job.labels, job.label_names = path, read_label_names(path)
    if unused := sorted(set(files) - {*matches.values(), *(job.source.path for job in jobs)}):
        names = [str(path.relative_to(directory)) for path in unused]
        report_unused(f"{directory}: label files that match no scan are unused: {some(names)}.")
    return [job for job in jobs if job.source.id not in matches]


def attach_masks(jobs: Sequence[Job], directory: Path, attribute: str, suffix: str = "") -> list[Job]:
    """Set `attribute` of each job to its volume in `directory`, and return the jobs that have none.

    Args:
        suffix: What follows the scan's name in the volume's name.
    """
    files = [path for path in find_label_files(directory) if (volume_name(path) or "").endswith(suffix)]
    matches = match_label_files([job.source for job in jobs], files, directory)
    if jobs and not matches:
        raise InputError(f"{directory} has no volume named as a scan here, such as {jobs[0].source.id}{suffix}.")
    for job in jobs:
        setattr(job, attribute, matches.get(job.source.id))
    return [job for job in jobs if job.source.id not in matches]


def validate_all_matched(unmatched: Sequence[Job], directory: Path) -> None:
    if unmatched:
        raise InputError(
            f"{directory} has no volume named as the scan {some([str(job.source.path) for job in unmatched])}. "
            "Give one for each scan, in a subdirectory named as the scan's if scans share a file name."
        )


def attach_tables(jobs: Sequence[Job], inputs: Inputs) -> set[str]:
    """Returns the series that the annotations name."""
    crop_series = _attach_crops(jobs, inputs.crops) if inputs.crops else set()
    present = {job.seriesuid for job in jobs}
    _check_ids(inputs, present, crop_series)
    nodules = by_known_id(tables.read_spheres(inputs.annotations), present)
    excluded = by_known_id(tables.read_spheres(inputs.excluded, excluded=True), present)
    for path in inputs.excluded:
        report_unmatched_rows(path, tables.read_spheres([path], excluded=True), present)
    for job in jobs:
        own = [nodule.center_lps_mm for nodule in job.nodules]
        others = nodules.get(job.seriesuid, [])
        job.nodules += [n for n in others if all(np.abs(np.subtract(n.center_lps_mm, c)).max() > 0.5 for c in own)]
        job.excluded = excluded.get(job.seriesuid, [])
    return set(nodules)


def report_unmatched_rows(path: Path, listed_ids: Iterable[str], present_ids: Iterable[str]) -> None:
    listed_ids = set(listed_ids)
    if unmatched := sorted(listed_ids - match_ids(listed_ids, present_ids).keys()):
        report_unused(f"{path}: rows for {len(unmatched)} scans that are not here are unused: {some(unmatched)}.")


def refuse_overlooked_tables(found: Sequence[Path], unlabelled: set[str]) -> None:
    """`found` are tables that lie with the scans, but are not in use."""
    for path in found:
        named: dict[str, list[Sphere]] = {}
        with suppress(InputError):  # It may be a table of something else.
            named = by_known_id(tables.read_spheres([path]), unlabelled)
        if any(named.values()):
            raise InputError(
                f"{path} has nodules for {some(sorted(named))}, which would otherwise count as free of them. "
                "Add it with --annotations, or move it away."
            )


def _attach_crops(jobs: Sequence[Job], table: Path) -> set[str]:
    """Returns the series that the table's crops were cut from."""
    required = ("name", "seriesuid", *tables.COORDINATES, "diameter_mm")
    rows: dict[str, tables.Row] = {}
    for row in tables.read_rows(
        table, required, ("texture",), ignored=(*tables.SPLIT_COLUMNS, "readers", "calcification")
    ):
        if rows.setdefault(row.text("name"), row) is not row:
            raise row.error(f"the crop {row.text('name')} is listed twice. Keep one row.")
    report_unmatched_rows(table, rows, (job.source.id for job in jobs))
    by_scan = {scan: rows[name] for name, scan in match_ids(rows, (job.source.id for job in jobs)).items()}
    for job in jobs:
        if job.source.id in by_scan:
            row = by_scan[job.source.id]
            job.is_crop, job.seriesuid = True, row.text("seriesuid")
            job.nodules = [Sphere(row.center_lps_mm(), row.number("diameter_mm"), tables.texture(row))]
    return {row.text("seriesuid") for row in rows.values()}


def _check_ids(inputs: Inputs, present: set[str], crop_series: set[str]) -> None:
    """A collection's own list of scans vouches for ids whose scans were not downloaded."""
    lists = [path for table in inputs.annotations if (path := table.with_name("seriesuids.csv")).is_file()]
    collection = {name for path in lists for name in tables.read_statuses(path)}
    vouched = crop_series.union(collection, *map(tables.read_statuses, inputs.split))
    any_match = bool(match_ids(collection, present))
    named: set[str] = set()
    for path in inputs.annotations:
        listed = tables.read_spheres([path])
        matched = match_ids(listed, present)
        named |= matched.keys()
        unknown = sorted(listed.keys() - matched.keys() - vouched)
        if unknown and not inputs.partial:
            raise InputError(
                f"The annotations name scans that were not found: {some(unknown)}. {_WHAT_AN_ID_IS} "
                "If only part of the collection is here, add --partial."
            )
        if unknown and not matched and not any_match:
            raise InputError(f"No id in {path} is that of a scan here; the first is {unknown[0]}. {_WHAT_AN_ID_IS}")
        report_unmatched_rows(path, listed, present)
    for path in inputs.split:
        report_unmatched_rows(path, tables.read_statuses(path), present)
    if inputs.annotations and not (named or any_match):
        raise InputError(f"The annotations name none of the scans here, such as {min(present)}. {_WHAT_AN_ID_IS}")
