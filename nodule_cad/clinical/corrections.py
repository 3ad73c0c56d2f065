"""Laying a reader's corrections over what the networks found. They go by place, so they outlive a new search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from data_prep.geometry import Point, as_point
from nodule_cad.clinical.findings import Measured
from nodule_cad.clinical.image_identity import contains_images
from nodule_cad.clinical.measure import measure
from nodule_cad.clinical.nodule import Nodule
from nodule_cad.store.corrections import FINDING_ACTIONS, Correction, Corrections
from nodule_cad.store.results import Candidate, Finding, Result, Segment, to_tenths
from nodule_cad.store.signature import Signature

NEAR_MM = 3.0
_SAME_SIZE_RATIO, _SAME_SIZE_MM = 2.0, 4.0


def corrected(measured: Measured, corrections: Corrections) -> Measured:
    """Rejected nodules stay in the list for now, so that follow-up knows them."""
    nodules, notes = list(measured.nodules), list(measured.notes)
    changes: dict[int, dict[str, Any]] = {}
    own = select_applicable(corrections, measured)
    if len(own) < len(corrections.in_effect):
        notes.append("The scan's images have changed since it was reviewed, so some corrections no longer apply.")
    for correction in own:
        if correction.mark is None or correction.action not in FINDING_ACTIONS:
            continue
        if (index := _index_of(correction.mark, nodules)) is None:
            if (outlined := measured.outlined(correction.mark, nodules)) is None:
                notes.append(_absorbed(correction.action, correction.mark))
                continue
            index = len(nodules)
            nodules.append(replace(outlined, is_readers=True))
        nodules[index] = _judged(nodules[index], correction)
        changes[index] = changes.get(index, {}) | correction.changes
    for index, changed in changes.items():
        if changed:
            nodules[index] = _edited(nodules[index], changed, measured, nodules[:index] + nodules[index + 1 :])
    exam_corrections = tuple(correction for correction in own if correction.action not in FINDING_ACTIONS)
    measured = replace(measured, nodules=nodules, notes=tuple(notes), revision=corrections.revision)
    return replace(measured, exam_corrections=exam_corrections)


def select_applicable(corrections: Corrections, measured: Measured) -> list[Correction]:
    """Select the corrections in effect that were made on this scan's images. Neither a path nor a UID proves that.

    All except a sign-off also apply after more slices of the series have arrived.
    """

    def is_applicable(correction: Correction) -> bool:
        if correction.action == "reviewed":
            return correction.images == measured.scan.checksum
        key = ("contains_images", correction.images)
        return measured.marked.remembered(key, lambda: contains_images(measured.scan, correction.images))

    return list(filter(is_applicable, corrections.in_effect))


def apply_resolutions(measured: Measured) -> Measured:
    """Mark as gone the `not compared` prior nodules that a reader resolved. Call it after follow-up."""

    def apply_resolution(prior: Finding) -> Finding:
        is_resolved = any(is_resolution_of(correction, prior) for correction in measured.exam_corrections)
        if not (is_resolved and prior.change and prior.is_not_compared):
            return prior
        unrated = replace(prior, lung_rads="", lung_rads_rule="", advice="", advice_rule="")
        return replace(unrated, change=replace(prior.change, status="gone"), review="resolved")

    return replace(measured, gone=tuple(map(apply_resolution, measured.gone)))


def is_resolution_of(correction: Correction, prior: Finding) -> bool:
    """Return whether `correction` resolves `prior`. Both marks are in the frame of the scan that last showed it."""
    if correction.action != "resolve" or not (correction.mark and prior.mark):
        return False
    return correction.prior_seriesuid == prior.history[-1].seriesuid and is_same_lesion(correction.mark, prior.mark)


def is_infection_confirmed(findings: Sequence[Finding], measured: Measured) -> bool:
    """Return whether a reader confirmed an infection, and the categorized `findings` are still those of that time."""
    signatures = _get_signatures(measured, "infection")
    return any(signature is None or signature.matches_findings(findings) for signature in signatures)


def apply_review_status(result: Result, measured: Measured) -> Result:
    """Set `reviewed` if a sign-off covers the final `result`, or else warn of each outdated sign-off or infection."""
    warnings = []
    if signatures := _get_signatures(measured, "reviewed"):
        differences = [signature.describe_difference(result) if signature else None for signature in signatures]
        if unreviewed_count := sum(not finding.review for finding in result.findings):
            warnings.append(f"It was reviewed, but {unreviewed_count} of its findings have come since.")
        elif all(differences):
            warnings.append(f"It was reviewed, but {differences[-1]} since. Review it again.")
        else:
            return replace(result, reviewed=True)
    if measured.has_exam_correction("infection") and not is_infection_confirmed(result.findings, measured):
        warnings.append("A reader confirmed an infection, but the findings have changed since, so it is not applied.")
    return replace(result, warnings=(*result.warnings, *warnings))


def is_same_lesion(one: Candidate, other: Candidate) -> bool:
    """A verdict on a speck must not pass to a mass that other weights find about it."""
    small, large = sorted((one.diameter_mm, other.diameter_mm))
    is_alike = large <= max(_SAME_SIZE_RATIO * small, small + _SAME_SIZE_MM)
    return is_alike and math.dist(one.center_lps_mm, other.center_lps_mm) <= max(NEAR_MM, small / 2)


def _get_signatures(measured: Measured, action: str) -> list[Signature | None]:
    """Return the signatures of `action`, oldest first. One without a signature counts only if none has one."""
    signatures = [correction.signature for correction in measured.exam_corrections if correction.action == action]
    return [signature for signature in signatures if signature] or signatures


def _index_of(mark: Candidate, nodules: list[Nodule]) -> int | None:
    marks = {index: nodule.finding.mark for index, nodule in enumerate(nodules) if nodule.finding.mark}
    alike = [index for index, other in marks.items() if is_same_lesion(mark, other)]
    return min(alike, key=lambda index: math.dist(marks[index].center_lps_mm, mark.center_lps_mm), default=None)


def _absorbed(action: str, mark: Candidate) -> str:
    place = ", ".join(f"{value:.0f}" for value in mark.center_lps_mm)
    return f"The reader's '{action}' at ({place}) was not applied: that place is part of another finding."


def _judged(nodule: Nodule, correction: Correction) -> Nodule:
    is_added = nodule.is_readers and (correction.action == "add" or nodule.finding.review == "added")
    review = "rejected" if correction.action == "reject" else "added" if is_added else "accepted"
    return replace(nodule, finding=replace(nodule.finding, review=review))


def _edited(nodule: Nodule, changes: dict[str, Any], measured: Measured, others: list[Nodule]) -> Nodule:
    found = nodule.finding
    if "size_mm" in changes:
        nodule = _resized(nodule, to_tenths(changes["size_mm"]), measured, others)
    finding, texture = nodule.finding, changes.get("texture", found.texture)
    solid_part = min(to_tenths(changes.get("solid_mm", found.solid_mm)), finding.size_mm)
    solid_mm = {"solid": finding.size_mm, "part-solid": solid_part, "ground-glass": 0.0}[texture]
    finding = replace(finding, texture=texture, solid_mm=solid_mm, benign=changes.get("benign", ""))
    if "texture" in changes and texture != "solid":
        finding = replace(finding, calcified=False)
    if lobe := changes.get("lobe"):
        finding = replace(finding, lobe=lobe, other_lobe=None, side="right" if lobe[0] == "R" else "left")
    kept = [name for name in changes if name != "benign"] + ["diameter_mm"] * ("size_mm" in changes)
    finding = replace(finding, machine={name: getattr(found, name) for name in kept} or None)
    return replace(nodule, finding=finding).first_seen(measured.scan)


def _resized(nodule: Nodule, size_mm: float, measured: Measured, others: list[Nodule]) -> Nodule:
    """The outline is scaled about its centre, so that the mask and the volume follow the size.

    A nodule that is enlarged stays `calcified` only if the scaled mask passes the test too.
    """
    found, factor = nodule.finding, size_mm / nodule.finding.size_mm
    arguments = (measured.scan, measured.marked, nodule.outline.scaled(factor), found.probability)
    scaled = measure(*arguments, others) or measure(*arguments, []) or nodule
    long_mm = max(round(found.long_axis_mm * factor, 1), size_mm)
    finding = replace(
        found,
        size_mm=size_mm,
        long_axis_mm=long_mm,
        short_axis_mm=round(2 * size_mm - long_mm, 1),
        long_axis_lps_mm=_scaled(found.long_axis_lps_mm, found.center_lps_mm, factor),
        short_axis_lps_mm=_scaled(found.short_axis_lps_mm, found.center_lps_mm, factor),
        calcified=found.calcified and (factor <= 1 or scaled.finding.calcified),
        **_of_the_voxels(scaled.finding),
    )
    return replace(nodule, finding=finding, outline=scaled.outline, box=scaled.box, mask=scaled.mask)


def _of_the_voxels(finding: Finding) -> dict[str, Any]:
    return {name: getattr(finding, name) for name in ("diameter_mm", "volume_mm3", "mean_hu")}


def _scaled(ends: Segment | None, center: Point, factor: float) -> Segment | None:
    if ends is None:
        return None
    first, last = (center + np.subtract(ends, center) * factor).round(3)
    return as_point(first), as_point(last)
