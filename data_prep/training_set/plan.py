"""Working out what `prepare` will convert, and checking all of it before any work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from data_prep.annotations.ids import match_ids
from data_prep.annotations.tables import Sphere
from data_prep.annotations.unused import report_unused
from data_prep.errors import InputError, some
from data_prep.geometry import Grid, cube_bounds, lps_from_ras
from data_prep.reading.discovery import discover
from data_prep.training_set import attach
from data_prep.training_set.datasets import is_nnunet_dataset, read_dataset
from data_prep.training_set.jobs import Inputs, Job, make_ids_distinct
from data_prep.training_set.label_matching import (
    find_slicer_segmentations,
    is_tagged_label_directory,
    pair_adjacent_labels,
)
from data_prep.training_set.patients import assign_patients
from data_prep.training_set.splits import LEFT_OUT, Splits

RAS_REMEDY = "Coordinates must be LPS: negate coordX and coordY."


def plan(inputs: Inputs, output: Path, more: Sequence[Job] = ()) -> list[Job]:
    inputs = _with_luna16_files(inputs)
    splits = Splits()
    splits.read(inputs.split)
    splits.read([*inputs.annotations, *([inputs.crops] if inputs.crops else [])], has_other_columns=True)
    jobs = _find_jobs(inputs, output)
    if not jobs and not more:
        raise InputError("No scans were found to prepare. Give a folder of CT scans.")
    named = attach.attach_tables(jobs, inputs)
    replaced = {job.source.id for job in more}
    if replaced_paths := [str(job.source.path) for job in jobs if job.source.id in replaced]:
        report_unused(f"Reviewed scans of the same id replace {some(replaced_paths)}.")
    jobs = [*(job for job in jobs if job.source.id not in replaced), *more]
    problems, headers = [], {}
    for job in jobs:
        try:
            grid, headers[job.source.id] = job.source.survey()
            _check_places(job, grid)
        except InputError as error:
            problems.append(f"{job.source.path}: {error}")
    if problems:
        raise InputError(f"Nothing was prepared. Scans that cannot be used: {len(problems)}\n" + "\n".join(problems))
    _assign_splits(jobs, headers, splits, all_listed=bool(inputs.split))
    jobs = [job for job in jobs if job.split != LEFT_OUT]
    if not jobs:
        raise InputError("Every scan is reserved, so there is nothing to prepare. Check the split table.")
    _check_unlabelled([job for job in jobs if job.seriesuid not in named], inputs)
    return jobs


def _check_unlabelled(jobs: list[Job], inputs: Inputs) -> None:
    """Only a table of annotations can say, by leaving a scan out, that it has no nodules."""
    unlabelled = {job.seriesuid for job in jobs if not (job.listed or job.nodules or job.labels or job.readings)}
    in_use = {path.resolve() for path in inputs.annotations}
    attach.refuse_overlooked_tables(
        [p for p in _find(inputs, "annotations.csv") if p.resolve() not in in_use], unlabelled
    )
    if unlabelled and not inputs.annotations:
        raise InputError(
            f"No annotations were found for {some(sorted(unlabelled))}. Give --annotations, --labels or --crops, or "
            "add LIDC's XML. In --annotations, a row with only an id marks a scan without nodules."
        )


def _find(inputs: Inputs, name: str) -> list[Path]:
    """In the top folders of the scans."""
    return [path for root in inputs.scans for depth in range(3) for path in sorted(root.glob("*/" * depth + name))]


def _with_luna16_files(inputs: Inputs) -> Inputs:
    """Pick up the tables and lung masks that a LUNA16 or Tianchi download has in its top folders."""
    annotations = inputs.annotations or ([] if inputs.labels else _find(inputs, "annotations.csv"))
    if not inputs.annotations:  # LUNA16's evaluation script comes with a second copy.
        annotations = [path for path in annotations if path.parent.name != "annotations"] or annotations
    return replace(
        inputs,
        annotations=annotations,
        excluded=inputs.excluded or _find(inputs, "annotations_excluded.csv")[:1],
        lung_masks=inputs.lung_masks or next(iter(_find(inputs, "seg-lungs-LUNA16")), None),
    )


def _find_jobs(inputs: Inputs, output: Path) -> list[Job]:
    jobs: list[Job] = []
    roots = []
    for path in inputs.scans:
        if path.suffix.lower() == ".json" or (not inputs.labels and is_nnunet_dataset(path)):
            jobs += read_dataset(path)
        else:
            roots.append(path)
    datastores = [root for root in roots if is_tagged_label_directory(root / "labels")]
    if roots:
        label_directories = (inputs.labels, inputs.readers, inputs.lung_masks, inputs.lobe_masks)
        exclude = [output, *filter(None, label_directories), *(root / "labels" for root in datastores)]
        segmentations = [] if inputs.labels else find_slicer_segmentations(roots, exclude)
        pairs = pair_adjacent_labels(discover(*roots, exclude=exclude).sources, segmentations)
        jobs += [Job(source, source.id, labels=labels) for source, labels in pairs]
    jobs = make_ids_distinct(jobs)
    attach.attach_readings(jobs, roots)
    if inputs.labels:
        jobs = _attach_labels(jobs, inputs.labels, jobs, inputs)
    for root in [] if inputs.labels else datastores:
        jobs = _attach_labels(jobs, root / "labels", [job for job in jobs if root in job.source.path.parents], inputs)
    if inputs.lung_masks:
        attach.validate_all_matched(attach.attach_masks(jobs, inputs.lung_masks, "lung_mask"), inputs.lung_masks)
    if inputs.readers:
        attach.attach_masks(jobs, inputs.readers, "reader_outlines", suffix="_readers")
    if inputs.lobe_masks:
        attach.attach_masks(jobs, inputs.lobe_masks, "lobe_mask")
    return jobs


def _attach_labels(jobs: list[Job], directory: Path, selected: list[Job], inputs: Inputs) -> list[Job]:
    """Label the `selected` jobs, and return `jobs` without the unlabelled scans of a MONAI Label datastore."""
    unmatched = attach.attach_nodule_labels(selected, directory)
    is_datastore = is_tagged_label_directory(directory) or directory.resolve().match("labels/final")
    if is_datastore and len(unmatched) == len(selected):
        raise InputError(
            f"{directory} has no label under 'final' for any scan. Those under 'original' are a model's predictions. "
            "Submit reviewed labels in MONAI Label."
        )
    if not is_datastore or inputs.annotations:
        attach.validate_all_matched(unmatched, directory)
    if unlabelled_ids := {job.source.id for job in unmatched}:
        report_unused(f"{directory}: scans without a final label are left out: {some(sorted(unlabelled_ids))}.")
    return [job for job in jobs if job.source.id not in unlabelled_ids]


def _check_places(job: Job, grid: Grid) -> None:
    for nodule in job.nodules[:1] if job.is_crop else job.nodules:
        if not grid.contains(nodule.center_lps_mm):
            place = ", ".join(f"{value:.1f}" for value in nodule.center_lps_mm)
            looks_ras = grid.contains(lps_from_ras(nodule.center_lps_mm))
            remedy = f"Its x and y look like RAS. {RAS_REMEDY}" if looks_ras else "Give LPS millimetres, not voxels."
            raise InputError(f"the nodule at ({place}) lies outside the scan. {remedy}")
    if job.is_crop:

        def touches(sphere: Sphere) -> bool:
            return all(grid.crop(grid.box_around(cube_bounds(sphere.center_lps_mm, sphere.diameter_mm / 2))).shape)

        job.nodules, job.excluded = list(filter(touches, job.nodules)), list(filter(touches, job.excluded))


def _assign_splits(jobs: list[Job], header_ids: dict[str, str | None], splits: Splits, all_listed: bool) -> None:
    named = splits.patient_of_scan.keys() | splits.split_of_patient.keys()
    listed_as = {scan: listed for listed, scan in match_ids(named, (job.seriesuid for job in jobs)).items()}
    table_patients = {scan: splits.patient_of_scan.get(listed) for scan, listed in listed_as.items()}
    assign_patients(jobs, header_ids, table_patients, splits.spellings)
    for job in jobs:
        names = (listed_as.get(job.seriesuid, job.seriesuid), header_ids[job.source.id] or "")
        table_split = next(filter(None, map(splits.split_of_patient.get, names)), None)
        for split in filter(None, (table_split, job.split)):  # A Decathlon list may have set `job.split`.
            splits.assign(job.patient, split)
    patients = {job.patient for job in jobs}
    if all_listed and (missing := [job.seriesuid for job in jobs if job.patient not in splits.split_of_patient]):
        raise InputError(f"The split table leaves out {some(missing)}. Give every scan a split.")
    splits.fill_in(patients)
    for job in jobs:
        job.split = splits.split_of_patient[job.patient]
