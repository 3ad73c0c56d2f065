"""What `prepare` is given, and the job that it makes of each scan."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from data_prep.annotations.label_metadata import convert_boxes, read_label_names
from data_prep.annotations.tables import Sphere
from data_prep.errors import InputError
from data_prep.files import safe_name
from data_prep.reading.discovery import find_one, with_path_in_id
from data_prep.reading.sources import Source
from data_prep.reading.volume_files import volume_name


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Everything that `nodule-cad prepare` is given. See docs/training.md."""

    scans: Sequence[Path]
    annotations: Sequence[Path] = ()
    excluded: Sequence[Path] = ()
    split: Sequence[Path] = ()
    crops: Path | None = None
    labels: Path | None = None
    readers: Path | None = None
    lung_masks: Path | None = None
    lobe_masks: Path | None = None
    partial: bool = False


@dataclass
class Job:
    """`listed` says that `nodules` came from a list of this scan's boxes, so that none means none.

    `rejected` are places that were taken for nodules, and that a reader struck out.
    `label_names` has the dataset's name for each voxel value of `labels`.
    """

    source: Source
    seriesuid: str
    patient: str = ""
    split: str = ""
    is_crop: bool = False
    listed: bool = False
    nodules: list[Sphere] = field(default_factory=list)
    excluded: list[Sphere] = field(default_factory=list)
    rejected: list[Sphere] = field(default_factory=list)
    labels: Path | None = None
    reader_outlines: Path | None = None
    lung_mask: Path | None = None
    lobe_mask: Path | None = None
    readings: Path | None = None
    label_names: dict[int, str] = field(default_factory=dict)

    @property
    def fold(self) -> int | None:
        found = re.fullmatch(r"subset(\d+)", self.source.path.parent.name)
        return int(found[1]) if found else None


def job_for_item(item: dict, folder: Path) -> Job:
    """From MONAI's `{image, label}`, or `{image, box}` with boxes as centre and size in LPS millimetres."""
    image = folder / item["image"]
    name = volume_name(image)
    source = Source(safe_name(name), image) if name is not None else find_one(image)
    if "box" in item:
        return Job(source, source.id, listed=True, nodules=convert_boxes(item["box"]))
    labels = folder / item["label"]
    return Job(source, source.id, labels=labels, label_names=read_label_names(labels))


def make_ids_distinct(jobs: Sequence[Job]) -> list[Job]:
    """Add a hash of the path to the ids of scans that share a name, so that each gets its own case directory."""
    id_counts = Counter(job.source.id.casefold() for job in jobs)
    distinct: dict[str, Job] = {}
    for job in jobs:
        if id_counts[job.source.id.casefold()] > 1 and not job.source.named_by_uid:
            source = with_path_in_id(job.source)
            job = replace(job, source=source, seriesuid=source.id if job.seriesuid == job.source.id else job.seriesuid)
        if distinct.setdefault(job.source.id, job) is not job:
            raise InputError(f"{job.source.path} is listed twice. List each scan once.")
    return list(distinct.values())
