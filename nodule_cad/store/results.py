"""What the pipeline reports about a scan, and its form in `findings.json`. Places are LPS millimetres."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from data_prep.errors import InputError
from data_prep.files import read_json

FORMAT, FORMAT_VERSION = "nodule-cad findings", 5
MAX_MARKS = 100  # Of a scan, as LUNA16 allows.
NOTICE = "For research use only. Not a medical device. Lung-RADS categories are size-based suggestions."
MASS_OVER_MM = 30
GUIDELINE_NAMES = {"lung-rads": "Lung-RADS v2022", "fleischner": "Fleischner 2017"}
LOBE_NAMES = {
    "RUL": "right upper lobe",
    "RML": "right middle lobe",
    "RLL": "right lower lobe",
    "LUL": "left upper lobe",
    "LLL": "left lower lobe",
}

# What a reader may confirm of a nodule, with its category then.
BENIGN = {"juxtapleural": ("2", "juxtapleural and benign"), "fat": ("1", "to hold fat")}

Segment = tuple[tuple[float, float, float], tuple[float, float, float]]
Texture = Literal["solid", "part-solid", "ground-glass"]
Plane = Literal["axial", "coronal", "sagittal"]
Status = Literal["new", "stable", "growing", "shrinking", "gone", "not compared"]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    center_lps_mm: tuple[float, float, float]
    probability: float
    diameter_mm: float

    def holds(self, place: tuple[float, float, float], at_least_mm: float = 0) -> bool:
        """Whether a place lies within its radius."""
        return math.dist(place, self.center_lps_mm) <= max(self.diameter_mm / 2, at_least_mm)


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """A nodule in one scan, with the texture that it counts as. A `size_mm` of 0 means that it was not there.

    `size_change_mm` and `solid_change_mm` are the changes since the previous sighting between measurements of the same
    method and plane. They are None where the reported sizes are the best comparison.
    """

    seriesuid: str
    date: str | None
    texture: Texture
    size_mm: float
    solid_mm: float = 0.0
    volume_mm3: float = 0.0
    calcified: bool = False
    is_reader_measured: bool = False
    size_change_mm: float | None = None
    solid_change_mm: float | None = None


@dataclass(frozen=True, kw_only=True)
class AlternativeHistory:
    """A history that the images do not rule out. It holds under `assumption`.

    It ends with the finding's scan or, if that scan truncates the nodule, with the one before.
    """

    assumption: str
    sightings: tuple[Sighting, ...]


@dataclass(frozen=True, kw_only=True)
class Change:
    """Against the last scan that showed its place. `prior_center_lps_mm` is in that scan's frame, if it was read.

    `doubling_days` is negative for a nodule that got smaller, and None unless its volume changed by over 25%.
    """

    status: Status
    days: int
    prior_center_lps_mm: tuple[float, float, float] | None
    prior_size_mm: float | None = None
    prior_solid_mm: float | None = None
    prior_volume_mm3: float | None = None
    doubling_days: float | None = None
    prior_texture: Texture | None = None


@dataclass(frozen=True, kw_only=True)
class Finding(Candidate):
    """A mark above the threshold, measured from its outline. `number` is its label in `nodules.nii.gz`.

    `size_mm`, the mean of the two axes, decides the category. `suggestions` are for a reader, and have not changed it.
    `other_lobe` is where it may lie instead, if it is too near a fissure to be sure. The cancer risk lies from
    `brock_low` to `brock_high`, and `brock_note` says what is unknown, or why there is none.

    `track` names the nodule in all of a patient's scans, and `history` ends with this one. `mark` is what it was
    outlined from. `review` and `benign` are a reader's word, and `machine` holds the values that a reader replaced.
    """

    number: int
    volume_mm3: float
    long_axis_mm: float
    short_axis_mm: float
    size_mm: float
    mean_hu: float
    texture: Texture
    solid_mm: float
    calcified: bool
    side: Literal["right", "left"] | None
    pleura_distance_mm: float | None
    slice_number: int
    lung_rads: str = ""
    lung_rads_rule: str = ""
    suggestions: tuple[str, ...] = ()
    change: Change | None = None
    long_axis_lps_mm: Segment | None = None
    short_axis_lps_mm: Segment | None = None
    lobe: str | None = None
    other_lobe: str | None = None
    fissure_distance_mm: float | None = None
    spiculated: bool | None = None
    brock_low: float | None = None
    brock_high: float | None = None
    brock_note: str = ""
    advice: str = ""
    advice_rule: str = ""
    track: str = field(default="", compare=False)
    history: tuple[Sighting, ...] = field(default=(), compare=False)
    mark: Candidate | None = None
    review: str = ""
    benign: str = ""
    machine: dict[str, Any] | None = None
    measurement_plane: Plane = "axial"
    solid_measurement_plane: Plane = "axial"
    plane_sizes_mm: dict[str, float] | None = None  # The machine's mean size in each plane.
    segmentation_method: Literal["network", "density"] = "network"
    alternative_histories: tuple[AlternativeHistory, ...] = field(default=(), compare=False)

    @property
    def is_reader_measured(self) -> bool:
        return not {"size_mm", "solid_mm"}.isdisjoint(self.machine or {})

    @property
    def is_not_compared(self) -> bool:
        return self.change is not None and self.change.status == "not compared"


@dataclass(frozen=True, kw_only=True)
class Result:
    """`lung_rads` is None from the bundles that stop before findings. `gone` are the prior nodules without a match.

    `recommendation` is that of the `guideline`. `paragraph` tells the whole result, to paste into a report.
    `rejected` are the findings that a reader struck out, and `revision` counts the reader's steps.
    """

    seriesuid: str
    findings: tuple[Finding, ...]
    candidates: tuple[Candidate, ...]
    lung_rads: str | None
    lung_rads_rule: str | None
    guideline: str | None = None
    recommendation: str | None = None
    recommendation_rule: str | None = None
    paragraph: str | None = None
    suggestions: tuple[str, ...] = ()
    warnings: tuple[str, ...]
    gone: tuple[Finding, ...] = ()
    mode: str
    threshold: float | None
    weights: dict[str, str]
    software: str
    patient: str | None = None
    date: str | None = None
    reviewed: bool = False
    revision: int = 0
    rejected: tuple[Finding, ...] = ()

    @property
    def not_compared(self) -> tuple[Finding, ...]:
        """The prior nodules that neither the images nor a reader have resolved. They keep their last category."""
        return tuple(finding for finding in self.gone if finding.is_not_compared)

    @property
    def review_note(self) -> str:
        if self.reviewed:
            return "Reviewed by a reader."
        return "Corrected in part, but not marked as reviewed." if self.is_corrected else "Not reviewed by a reader."

    @property
    def is_corrected(self) -> bool:
        return bool(self.rejected) or any(finding.review for finding in (*self.findings, *self.gone))

    def summary(self) -> list[str]:
        """The exam's category, next step, suggestions and warnings, as sentences."""
        rated = [f"Lung-RADS {self.lung_rads}: {self.lung_rads_rule}."] if self.lung_rads else []
        if self.guideline == "fleischner":
            rated = [f"{GUIDELINE_NAMES[self.guideline]}: {self.recommendation_rule}."]
        return [*rated, *filter(None, [self.recommendation]), *self.suggestions, *self.warnings, self.review_note]

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "format_version": FORMAT_VERSION, "notice": NOTICE, **asdict(self)}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Result:
        if content.get("format") != FORMAT or content["format_version"] > FORMAT_VERSION:
            raise InputError("It is not a findings.json, or is from a later release. Upgrade nodule-cad to read it.")
        if content["format_version"] == 1:
            content = _from_version_1(content)
        if content["format_version"] <= 2:
            content = _from_version_2(content)
        values = _with_tuples({name: content[name] for name in cls.__dataclass_fields__ if name in content})
        values["candidates"] = tuple(map(_candidate, values["candidates"]))
        for name in ("findings", "gone", "rejected"):
            values[name] = tuple(map(_finding, values.get(name, ())))
        return cls(**values)

    @classmethod
    def load(cls, path: str | Path) -> Result:
        """Read a `findings.json`."""
        return cls.from_json(read_json(Path(path)))


@dataclass(frozen=True)
class Outcome:
    """What became of one input of a batch: a row of `scans.csv`. Only `ok` has a result.

    `primary` says whether it is the series of its study that is followed. It is None outside a cohort.
    """

    seriesuid: str
    source: str
    status: Literal["ok", "refused", "failed", "skipped"]
    message: str
    seconds: float | None = None
    result: Result | None = None
    patient: str | None = None
    date: str | None = None
    primary: bool | None = None


def mean_size_mm(long_axis_mm: float, short_axis_mm: float) -> float:
    return to_tenths((long_axis_mm + short_axis_mm) / 2)


def to_tenths(size_mm: float) -> float:
    """Rounded half up."""
    return math.floor(round(size_mm * 10, 6) + 0.5) / 10


def _candidate(row: dict[str, Any]) -> Candidate:
    x, y, z = row["center_lps_mm"]
    return Candidate(center_lps_mm=(x, y, z), probability=row["probability"], diameter_mm=row["diameter_mm"])


def _finding(row: dict[str, Any]) -> Finding:
    parts = {
        "change": row["change"] and Change(**_with_tuples(row["change"])),
        "history": _parse_sightings(row.get("history", ())),
        "alternative_histories": tuple(
            AlternativeHistory(assumption=item["assumption"], sightings=_parse_sightings(item["sightings"]))
            for item in row.get("alternative_histories", ())
        ),
        "mark": row.get("mark") and _candidate(row["mark"]),
    }
    return Finding(**{**_with_tuples(row), **parts})


def _parse_sightings(rows: Iterable[dict[str, Any]]) -> tuple[Sighting, ...]:
    return tuple(Sighting(**row) for row in rows)


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Its values stay as they were stored, categories included. It had no advice, and no `size_mm`."""

    def sized(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{**row, "size_mm": mean_size_mm(row["long_axis_mm"], row["short_axis_mm"])} for row in rows]

    added = {"recommendation": None, "suggestions": [], "findings": sized(content["findings"])}
    return {**content, **added, "gone": sized(content["gone"])}


def _from_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Its advice was always Lung-RADS's. What its findings lack stays unknown."""
    guideline = "lung-rads" if content["lung_rads"] else None
    return {**content, "guideline": guideline, "recommendation_rule": content["lung_rads_rule"], "paragraph": None}


def _with_tuples(row: dict[str, Any]) -> dict[str, Any]:
    def as_tuples(value: Any) -> Any:
        return tuple(map(as_tuples, value)) if isinstance(value, list) else value

    return {name: as_tuples(value) for name, value in row.items()}
