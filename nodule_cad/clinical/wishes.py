"""From what a reader asks for, by a click or a row of a table, to the corrections that are stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from data_prep.errors import InputError
from data_prep.geometry import Point
from nodule_cad import options
from nodule_cad.clinical.advice import confirmable
from nodule_cad.clinical.corrections import (
    NEAR_MM,
    corrected,
    is_infection_confirmed,
    is_resolution_of,
    is_same_lesion,
    select_applicable,
)
from nodule_cad.clinical.findings import LOOK_SIZES_MM, Measured, as_candidate
from nodule_cad.detection.marks import Mark
from nodule_cad.store.corrections import Correction, Corrections
from nodule_cad.store.results import Candidate, Finding, Result
from nodule_cad.store.signature import Signature

ACTIONS = ("accept", "reject", "add", "edit", "apply", "resolve", "reviewed", "undo")
_FROM_THE_LUNGS_MM = 20

CandidateT = TypeVar("CandidateT", bound=Candidate)


@dataclass(frozen=True)
class Wish:
    """`changes` may hold `size_mm`, `solid_mm`, `texture` and `lobe`. `suggestion` says which to apply, of several.

    For `resolve`, `track` may identify the prior nodule instead of `place`.
    """

    action: str
    place: Point | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    suggestion: str | None = None
    track: str | None = None


@torch.inference_mode()
def granted(wish: Wish, result: Result, measured: Measured, corrections: Corrections) -> Corrections:
    """`corrections` with one more step, or as they are if it would change nothing. They gave the other two."""
    step = _step(wish, result, measured, corrections)
    return corrections.with_step(step, measured.scan.checksum) if step else corrections


def select_finding_at(place: Point, findings: Sequence[CandidateT]) -> CandidateT | None:
    near = (finding for finding in findings if finding.holds(place, NEAR_MM))
    return min(near, key=lambda finding: math.dist(finding.center_lps_mm, place), default=None)


def _step(wish: Wish, result: Result, measured: Measured, corrections: Corrections) -> list[Correction]:
    action = options.one_of("action", wish.action, ACTIONS)
    finding = wish.place and select_finding_at(wish.place, (*result.findings, *result.rejected))
    if action == "undo":
        return [_undo(wish, result, select_applicable(corrections, measured))]
    if action == "reviewed":
        unjudged = [Correction(action="accept", mark=one.mark) for one in result.findings if not one.review]
        return [] if result.reviewed else [*unjudged, Correction(action="reviewed")]
    if action == "apply" and wish.place is None:
        if is_infection_confirmed(result.findings, measured):
            return []
        _confirmed(wish, result.suggestions)
        return [Correction(action="infection", signature=Signature.from_result(result))]
    if action == "resolve" or (action == "reject" and not finding and _find_prior(wish, result)):
        return _resolve_prior(wish, result)
    if wish.place is None:
        raise InputError(f"{action} needs a place, in coordX, coordY and coordZ.")
    if not finding:
        return _added(wish, wish.place, measured)
    if action == "reject":
        return [] if finding.review == "rejected" else [Correction(action="reject", mark=finding.mark)]
    if action == "apply":
        if finding.benign and wish.suggestion in (None, finding.benign):
            return []
        return [Correction(action="edit", mark=finding.mark, changes={"benign": _confirmed(wish, finding.suggestions)})]
    if changes := _changes(wish, finding):
        return [Correction(action="edit", mark=finding.mark, changes=changes)]
    if action == "edit" and not wish.changes:
        raise InputError("edit needs a size_mm, solid_mm, texture or lobe.")
    return [] if finding.review in ("accepted", "added") else [Correction(action="accept", mark=finding.mark)]


def _find_prior(wish: Wish, result: Result) -> Finding | None:
    """Find the prior nodule that `wish` refers to, among those that are not compared or that a reader resolved."""
    priors = [prior for prior in result.gone if prior.is_not_compared or prior.review == "resolved"]
    priors = [prior for prior in priors if wish.track in (None, prior.track)]
    if wish.place:
        return select_finding_at(wish.place, priors)
    return next(iter(priors), None) if wish.track else None


def _resolve_prior(wish: Wish, result: Result) -> list[Correction]:
    if (prior := _find_prior(wish, result)) is None:
        choices = "; ".join(
            f"{prior.track}, {prior.size_mm:.1f} mm at {_text(prior.center_lps_mm)}" for prior in result.not_compared
        )
        raise InputError(
            f"resolve needs the track or the position of a prior nodule that is not compared: {choices or 'none is'}."
        )
    if not prior.is_not_compared:
        return []
    return [Correction(action="resolve", mark=prior.mark, prior_seriesuid=prior.history[-1].seriesuid)]


def _added(wish: Wish, place: Point, measured: Measured) -> list[Correction]:
    """Accepting a mark below the threshold adds it too."""
    below = select_finding_at(place, list(map(as_candidate, measured.others)))
    if wish.action != "add" and not (wish.action == "accept" and below):
        raise InputError(
            f"there is no finding at {_text(place)}. Give its place in LPS millimetres, as findings.csv has it."
        )
    lungs = measured.marked.search.lungs
    is_in_scan = measured.scan.volume.grid.contains(place)
    if not is_in_scan or (lungs and not lungs.touches(place, _FROM_THE_LUNGS_MM)):
        raise InputError(f"{_text(place)} lies outside the {'lungs' if is_in_scan else 'scan'}. Give LPS millimetres.")
    mark = below or as_candidate(_mark_at(place, measured))
    step = [Correction(action="add", mark=mark)]
    tried = corrected(replace(measured, notes=()), Corrections().with_step(step, measured.scan.checksum))
    if len(tried.nodules) == len(measured.nodules):
        raise InputError(f"what lies at {_text(place)} is part of another finding. Change that one's size instead.")
    changes = _changes(wish, tried.nodules[-1].finding)
    return [*step, *([Correction(action="edit", mark=mark, changes=changes)] if changes else [])]


def _mark_at(place: Point, measured: Measured) -> Mark:
    """What the networks see there, unless they would move off to something else."""
    judged = measured.judged_at(place, max(LOOK_SIZES_MM))
    on_it = [mark for mark in judged if as_candidate(mark).holds(place, NEAR_MM / 2)]
    return max(on_it, key=lambda mark: mark.probability, default=Mark(place, min(LOOK_SIZES_MM)))


def _changes(wish: Wish, finding: Finding) -> dict[str, Any]:
    changes = {name: value for name, value in wish.changes.items() if value != getattr(finding, name, None)}
    if (
        finding.other_lobe and "lobe" in wish.changes and wish.action == "edit"
    ):  # Naming the likelier lobe settles the doubt.
        changes["lobe"] = wish.changes["lobe"]
    texture, size_mm = changes.get("texture", finding.texture), changes.get("size_mm", finding.size_mm)
    if texture == "ground-glass" and changes.get("solid_mm") == 0:
        del changes["solid_mm"]
    Correction(action="edit", mark=finding.mark, changes=changes)  # It checks their names and values.
    if texture != "part-solid":
        # A row of findings.csv repeats the solid size from before the edit.
        machine = finding.machine or {}
        repeated_sizes = (size_mm, finding.size_mm, machine.get("size_mm"))
        if "solid_mm" in changes and changes.pop("solid_mm") not in repeated_sizes:
            raise InputError("only a part-solid nodule has a solid_mm. Set its texture too.")
    elif "texture" in changes and not wish.changes.get("solid_mm"):
        raise InputError("a part-solid nodule needs the size of its solid part, in solid_mm.")
    elif wish.changes.get("solid_mm", 0) > size_mm:
        raise InputError("solid_mm is larger than the nodule.")
    elif "texture" in changes:
        changes["solid_mm"] = wish.changes["solid_mm"]
    return changes


def _confirmed(wish: Wish, suggestions: Sequence[str]) -> str:
    offered = [name for suggestion in suggestions if (name := confirmable(suggestion))]
    if not offered:
        raise InputError("there is no suggestion to apply there.")
    return options.one_of("suggestion", wish.suggestion or (offered[0] if len(offered) == 1 else ""), offered)


def _undo(wish: Wish, result: Result, applicable: Sequence[Correction]) -> Correction:
    """Undo the last of the `applicable` steps, or the last at `wish.place`."""
    resolved = [finding for finding in result.gone if finding.review == "resolved"]
    finding = wish.place and select_finding_at(wish.place, (*result.findings, *result.rejected, *resolved))

    def is_target(correction: Correction) -> bool:
        if wish.place is None or correction.mark is None:
            return wish.place is None
        if not finding or not finding.mark:
            return correction.mark.holds(wish.place, NEAR_MM)
        if finding.review == "resolved":
            return is_resolution_of(correction, finding)
        return correction.action != "resolve" and is_same_lesion(correction.mark, finding.mark)

    steps = [correction.step for correction in filter(is_target, applicable)]
    if not steps:
        raise InputError("there is no correction to undo.")
    return Correction(action="undo", undoes=steps[-1])


def _text(place: Point) -> str:
    return "({:.1f}, {:.1f}, {:.1f})".format(*place)
