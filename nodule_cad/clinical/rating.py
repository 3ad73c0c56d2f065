"""From a scan's findings to its result: the exam's category, its advice and its warnings."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from data_prep.annotations.patients import Patient
from data_prep.geometry import as_point
from nodule_cad.clinical import coverage
from nodule_cad.clinical.corrections import apply_resolutions, apply_review_status, is_infection_confirmed
from nodule_cad.clinical.examined import Examined
from nodule_cad.clinical.findings import Measured
from nodule_cad.clinical.guidance import as_infection, guidance
from nodule_cad.clinical.wording import format_not_compared, paragraph
from nodule_cad.detection.marks import Mark
from nodule_cad.store.results import MAX_MARKS, Candidate, Finding, Result
from nodule_cad.version import __version__

_LIKELY = 0.5


def rated(measured: Measured, patient: Patient, guideline: str, label: str | None = None) -> Examined:
    """`label` is what the outputs call the patient."""
    measured = apply_resolutions(measured)
    pipeline, search, day = measured.marked.pipeline, measured.marked.search, measured.scan.study_date
    kept = [nodule for nodule in measured.nodules if nodule.finding.review != "rejected"]
    findings = tuple(replace(nodule.finding, number=number) for number, nodule in enumerate(kept, start=1))
    gaps = coverage.gaps_of(measured.marked)
    not_compared = [format_not_compared(finding) for finding in measured.gone if finding.is_not_compared]
    notes = [*not_compared, *measured.notes, *_about_the_settings(measured)]
    result = Result(
        seriesuid=measured.scan.id,
        findings=findings,
        candidates=_candidates(measured),
        lung_rads=None,
        lung_rads_rule=None,
        warnings=(*gaps, *coverage.limits(measured.scan), *notes),
        gone=measured.gone,
        mode=pipeline.mode,
        threshold=pipeline.threshold,
        weights=pipeline.weights,
        software=f"nodule-cad {__version__}",
        patient=label,
        date=day.isoformat() if day else None,
        revision=measured.revision,
        rejected=tuple(replace(nodule.finding, number=0) for nodule in measured.nodules if nodule not in kept),
    )
    if pipeline.calibration:
        result = _advised(result, measured, patient, guideline, gaps)
    nodules = [replace(one, finding=finding) for one, finding in zip(kept, result.findings, strict=True)]
    logits = pipeline.candidate_logits(search) if pipeline.mode == "candidates" else None
    return Examined(result, measured.scan, search.lungs, nodules, logits, measured.marked.lobes, measured.then)


def _advised(result: Result, measured: Measured, patient: Patient, guideline: str, gaps: list[str]) -> Result:
    hidden, incomplete = _hidden_by_the_threshold(measured), None
    if gaps:
        incomplete = "the lungs were not wholly seen"
    elif hidden and hidden[0].probability >= _LIKELY:
        incomplete = "the threshold left out what may be nodules"
    if_none = "no mark reached the threshold" if hidden else "no nodule was found"
    given = guidance(
        result.findings,
        patient,
        guideline,
        not_compared=result.not_compared,
        all_seen=measured.marked.search.lungs is not None and not incomplete,
        incomplete=incomplete,
        if_none="a reader rejected every finding" if result.rejected else if_none,
    )
    if is_infection_confirmed(result.findings, measured):
        given = as_infection(given, guideline)
    result = replace(
        result,
        findings=given.findings,
        gone=(*given.not_compared, *(finding for finding in result.gone if not finding.is_not_compared)),
        lung_rads=given.category.name,
        lung_rads_rule=given.category.rule,
        guideline=guideline,
        recommendation=given.recommendation,
        recommendation_rule=given.rule,
        suggestions=given.suggestions,
    )
    result = apply_review_status(result, measured)
    return replace(result, paragraph=paragraph(result))


def _hidden_by_the_threshold(measured: Measured) -> list[Mark]:
    """The marks that the calibrated threshold would report, and the one in use does not."""
    calibration, threshold = measured.marked.pipeline.calibration, measured.marked.pipeline.threshold
    if calibration is None or threshold is None:
        return []
    hidden = (mark for mark in measured.others if calibration.threshold <= mark.probability < threshold)
    return [mark for mark in hidden if not any(one.finding.holds(mark.center_lps_mm) for one in measured.nodules)]


def _about_the_settings(measured: Measured) -> Iterator[str]:
    pipeline = measured.marked.pipeline
    if hidden := _hidden_by_the_threshold(measured):
        yield (
            f"The threshold of {pipeline.threshold:g} leaves out {len(hidden)} of the marks that the calibrated one "
            f"would report, the best at a probability of {hidden[0].probability:.2f}."
        )
    if pipeline.threshold is not None and any(mark.probability >= pipeline.threshold for mark in measured.others):
        yield f"Only the {MAX_MARKS} most probable findings are listed; there are more."
    if pipeline.calibration and not pipeline.calibration.fitted_to.items() <= pipeline.weights.items():
        yield "The probabilities were calibrated for other weights. 'nodule-cad adopt' can fit them again."


def _candidates(measured: Measured) -> tuple[Candidate, ...]:
    """The networks' own answer, whatever a reader has made of it."""
    found = [replace(one.finding, **one.finding.machine or {}) for one in measured.nodules if not one.is_readers]
    marks: list[Finding | Mark] = [*found, *measured.others]
    return tuple(
        Candidate(
            center_lps_mm=as_point(np.round(mark.center_lps_mm, 2)),
            probability=mark.probability,
            diameter_mm=round(mark.diameter_mm, 2),
        )
        for mark in sorted(marks, key=lambda mark: -mark.probability)[:MAX_MARKS]
    )
