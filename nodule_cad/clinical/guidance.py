"""Each finding's risk and next step, and the exam's, by the chosen guideline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from data_prep.annotations.patients import Patient
from nodule_cad.clinical import advice, fleischner
from nodule_cad.clinical.brock import with_risk
from nodule_cad.clinical.lung_rads import Category, highest
from nodule_cad.store.results import Finding


class Guidance(NamedTuple):
    """The Lung-RADS `category` is given under either guideline."""

    findings: tuple[Finding, ...]
    not_compared: tuple[Finding, ...]
    category: Category
    recommendation: str
    rule: str
    suggestions: tuple[str, ...]


def guidance(
    findings: Sequence[Finding],
    patient: Patient,
    guideline: str,
    *,
    not_compared: Sequence[Finding] = (),
    all_seen: bool,
    incomplete: str | None,
    if_none: str,
) -> Guidance:
    """Assign each finding's risk and recommendation, and the exam's category and recommendation.

    Args:
        not_compared: The unresolved prior nodules. They count towards the exam with their last categories.
        all_seen: Whether both lungs were wholly searched.
        incomplete: Why the exam may have missed nodules, or None.
        if_none: The rule for an exam without nodules.
    """
    nodules = (*findings, *not_compared)

    def add_recommendation(finding: Finding) -> Finding:
        if guideline == "fleischner":
            nodule_advice = fleischner.for_nodule(finding, nodules, patient.age)
            return replace(finding, advice=nodule_advice.text, advice_rule=nodule_advice.rule)
        text = advice.next_step(finding.lung_rads, [finding])
        return replace(finding, advice=text, advice_rule=finding.lung_rads_rule)

    category = advice.categorize_exam(nodules, incomplete=incomplete, if_none=if_none)
    present = tuple(add_recommendation(with_risk(item, findings, patient, all_seen=all_seen)) for item in findings)
    unresolved = tuple(map(add_recommendation, not_compared))
    if guideline == "fleischner":
        text, rule = fleischner.for_exam(nodules, patient.age, incomplete, if_none)
        return Guidance(present, unresolved, category, text, rule, (fleischner.SCOPE,))
    text, suggestions = advice.recommendation(category.name, nodules), tuple(advice.exam_suggestions(nodules))
    return Guidance(present, unresolved, category, text, category.rule, suggestions)


def as_infection(given: Guidance, guideline: str) -> Guidance:
    """Apply a reader's confirmation of an infection. It never lowers a nodule that is known from an earlier scan."""
    rule, follow_up = "a reader found the pattern to be that of an infection", "Low-dose CT in 1 to 3 months"
    unexplained = advice.select_not_infection((*given.findings, *given.not_compared))
    category = highest([Category("0", rule), advice.categorize_exam(unexplained, incomplete=None)])
    if guideline == "fleischner":
        return given._replace(category=category)
    recommendation = f"{follow_up}."
    if category.name in ("4A", "4B"):
        recommendation = f"{advice.next_step(category.name, unexplained)} {follow_up} for the suspected infection."
    if category.name != "0":
        category = Category(category.name, f"{category.rule}; {rule}, which does not explain this nodule")
    return given._replace(category=category, recommendation=recommendation, rule=category.rule, suggestions=())
