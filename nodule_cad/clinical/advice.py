"""An exam's category and next step, and suggestions for a reader, which never change a category."""

from collections.abc import Iterable, Iterator, Sequence

from nodule_cad.clinical.histories import find_benign_conflict, get_possible_histories
from nodule_cad.clinical.lung_rads import ORDER, Category, highest
from nodule_cad.store.results import Finding

NOT_EXAMINED = "Only the lungs were searched: the mediastinum, the hila and the airways were not examined."
INCOMPLETE = "Incomplete: have a reader look at the warnings, and complete or repeat the CT."
PET_FROM_MM = 8
ON_THE_PLEURA_MM = 2.0
ON_A_FISSURE_MM = 3.0  # A fissure is placed less exactly than the pleura.
MOST_NEW_NODULES = 6
CONSOLIDATION_FROM_MM = 30

_NEXT_STEP = {
    "0": INCOMPLETE,
    "1": "Low-dose CT in 12 months.",
    "2": "Low-dose CT in 12 months.",
    "3": "Low-dose CT in 6 months.",
    "4A": "Low-dose CT in 3 months.",
    "4B": "Diagnostic work-up: diagnostic CT, PET/CT or tissue sampling.",
}
_IF_INFECTION = "If it is, a reader may set category 0, with CT in 1 to 3 months."


def categorize_exam(
    findings: Sequence[Finding], *, incomplete: str | None, if_none: str = "no nodule was found"
) -> Category:
    """The worst nodule's category. A reason why the exam is `incomplete` turns a 1 or 2 into 0."""
    categories = [Category(f.lung_rads, f"{get_label(f)}: {f.lung_rads_rule}") for f in findings]
    worst = highest(categories or [Category("1", if_none)])
    return Category("0", incomplete) if incomplete and worst.name in ("1", "2") else worst


def get_label(finding: Finding) -> str:
    """Name a finding in a rule. A prior nodule that was not compared has no number."""
    return f"nodule {finding.number}" if finding.number else f"prior nodule of {finding.history[-1].date}, not compared"


def recommendation(category: str, findings: Sequence[Finding]) -> str:
    return next_step(category, findings) + (f" {NOT_EXAMINED}" if category == "1" else "")


def next_step(category: str, findings: Sequence[Finding]) -> str:
    if category == "4A" and any(f.lung_rads == "4A" and f.solid_mm >= PET_FROM_MM for f in findings):
        return f"Low-dose CT in 3 months, or PET/CT, since {PET_FROM_MM} mm or more is solid."
    return _NEXT_STEP[category]


def confirmable(suggestion: str) -> str | None:
    """What a reader confirms by agreeing with a suggestion, if that changes a category."""
    starts = {"juxtapleural": "It may be juxtapleural", "fat": "It may hold fat", "infection": _IF_INFECTION}
    return next((name for name, words in starts.items() if words in suggestion), None)


def most_serious_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-ORDER.index(finding.lung_rads or "1"), -finding.size_mm))


def nodule_suggestions(finding: Finding, *, fat: bool) -> Iterator[str]:
    """Only where a reader's confirmation would change the category."""
    change = finding.change
    if finding.lung_rads == "1" or finding.benign or (change and change.status == "growing"):
        return
    on_the_pleura = finding.pleura_distance_mm is not None and finding.pleura_distance_mm <= ON_THE_PLEURA_MM
    on_a_fissure = finding.fissure_distance_mm is not None and finding.fissure_distance_mm <= ON_A_FISSURE_MM
    if (
        (on_the_pleura or on_a_fissure)
        and finding.lung_rads != "2"
        and not find_benign_conflict(finding, "juxtapleural")
    ):
        yield (
            f"It may be juxtapleural{'' if on_the_pleura else ', on a fissure,'} and benign. "
            "If it is smooth, and oval, lentiform or triangular, it is category 2."
        )
    if fat and not find_benign_conflict(finding, "fat"):
        yield "It may hold fat, as a hamartoma does. If so, it is category 1."
    if change and change.status == "stable" and (change.doubling_days or 0) > 0:
        yield "Its size is stable by the 1.5 mm rule, but its volume has grown by more than a repeat scan would show."


def may_be_infection(finding: Finding) -> bool:
    """Return whether `finding` is uncalcified and not known from an earlier scan. On a first scan, none is known."""
    status = finding.change.status if finding.change else "new"
    is_matched = len(finding.history) > 1 if finding.is_not_compared else status != "new"
    return bool(finding.number) and not finding.calcified and not is_matched


def select_not_infection(findings: Sequence[Finding]) -> list[Finding]:
    """Select the findings that a confirmed infection does not explain, including any that may have grown."""
    return [
        finding
        for finding in findings
        if not may_be_infection(finding) or any(history.has_grown for history in get_possible_histories(finding))
    ]


def exam_suggestions(findings: Sequence[Finding]) -> Iterator[str]:
    unexplained = list(filter(may_be_infection, findings))
    large = [f.number for f in unexplained if f.texture != "solid" and f.size_mm >= CONSOLIDATION_FROM_MM]
    if len(unexplained) > MOST_NEW_NODULES:
        pattern = f"The pattern may be infection: {len(unexplained)} nodules are not known from an earlier scan."
    elif large:
        pattern = f"Nodule {large[0]} may be consolidation from an infection."
    else:
        return
    floor = categorize_exam(select_not_infection(findings), incomplete=None).name
    remark = f" A nodule from an earlier scan would keep the exam at {floor}." * (ORDER.index(floor) > ORDER.index("0"))
    yield f"{pattern} {_IF_INFECTION}{remark}"
