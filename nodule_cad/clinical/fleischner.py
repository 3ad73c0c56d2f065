"""The Fleischner Society's 2017 advice for incidental nodules. The rules come from secondary sources."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nodule_cad.clinical.advice import INCOMPLETE, NOT_EXAMINED, get_label
from nodule_cad.clinical.histories import PossibleHistory, find_benign_conflict, get_possible_histories
from nodule_cad.clinical.lung_rads import NEW_SOLID, THREE_MONTHS
from nodule_cad.store.results import BENIGN, MASS_OVER_MM, Finding

FROM_AGE = 35
FOLLOWED_FROM_MM, LARGE_OVER_MM = 6, 8
SCOPE = "Fleischner's advice is not for screening, people under 35, known cancer or immunosuppression."

# From the mildest to the most urgent.
_STEPS = {
    "none": "No follow-up.",
    "optional": "No follow-up at low risk; at high risk, CT in 12 months is optional.",
    "incomplete": INCOMPLETE,
    "not covered": "Have a reader decide on follow-up.",
    "ground glass": "CT in 6 to 12 months, then every 2 years until 5 years.",
    "solid": "CT in 6 to 12 months, then at 18 to 24 months (optional at low risk).",
    "small subsolid": "CT in 3 to 6 months; if they are stable, consider CT at 2 and 4 years.",
    "several solid": "CT in 3 to 6 months, then at 18 to 24 months (optional at low risk).",
    "several subsolid": "CT in 3 to 6 months, then as the most suspicious nodule requires.",
    "part-solid": "CT in 3 to 6 months, then yearly until 5 years while the solid part is under 6 mm.",
    "solid part": "CT in 3 to 6 months, and diagnostic work-up if the solid part lasts.",
    "large": "CT in 3 months, PET/CT or tissue sampling.",
    "large solid part": "PET/CT, biopsy or resection.",
    "resection": "Diagnostic work-up; consider resection.",
    "work-up": "Diagnostic work-up: diagnostic CT, PET/CT or tissue sampling.",
}
_WORK_UP_STEPS = ("large solid part", "resection", "work-up")
_TIMED_STEPS = _STEPS.keys() - {"none", *_WORK_UP_STEPS}


class Advice(NamedTuple):
    """`step` is a key of the table above. `rule` says why."""

    step: str
    rule: str

    @property
    def text(self) -> str:
        return _STEPS[self.step]


def for_nodule(finding: Finding, findings: Sequence[Finding], age: float | None) -> Advice:
    """Recommend for `finding` as one among `findings`, by its worst possible history, and never less than for it alone.

    A prior nodule that was not compared also keeps the recommendation that it had.
    """
    alone = (_assess_history(finding, history) for history in get_possible_histories(finding))
    advice = _most_urgent([*alone, *_among(finding, findings)])
    if age is not None and age < FROM_AGE and advice.step not in _WORK_UP_STEPS and not _is_benign(finding):
        advice = Advice("not covered", "the guideline does not cover this patient's age")
    elif finding.change and finding.change.status in ("stable", "shrinking") and advice.step in _TIMED_STEPS:
        advice = Advice(advice.step, f"{advice.rule}; its times count from the first scan that showed it")
    previous = [Advice(step, finding.advice_rule) for step, text in _STEPS.items() if text == finding.advice]
    return _most_urgent([advice, *previous]) if finding.is_not_compared and not finding.number else advice


def for_exam(findings: Sequence[Finding], age: float | None, incomplete: str | None, if_none: str) -> tuple[str, str]:
    """The most urgent nodule's advice, and its rule. A scan that is `incomplete` is never let go without follow-up."""
    each = ((get_label(finding), for_nodule(finding, findings, age)) for finding in findings)
    named = [Advice(advice.step, f"{label}: {advice.rule}") for label, advice in each]
    worst = _most_urgent([*named, Advice("incomplete", incomplete) if incomplete else Advice("none", if_none)])
    return f"{worst.text} {NOT_EXAMINED}" if worst.step == "none" else worst.text, worst.rule


def _assess_history(finding: Finding, history: PossibleHistory) -> Advice:
    step, rule = _most_urgent(_apply_rules(finding, history))
    return Advice(step, rule + history.note)


def _apply_rules(finding: Finding, history: PossibleHistory) -> Iterator[Advice]:
    """Yield the recommendation of each rule that applies to a single nodule with `history`."""
    *earlier, latest = history.since_absence
    size, solid = _whole(latest.size), _whole(latest.solid)
    subject = f"{'new ' * history.is_new}{latest.texture} nodule of {size} mm"
    if size > MASS_OVER_MM:
        yield Advice("work-up", f"mass of {size} mm (over {MASS_OVER_MM} mm), which the table does not cover")
    if _is_benign(finding):
        feature = f"that a reader found {BENIGN[finding.benign][1]}" if finding.benign else "with benign calcification"
        yield Advice("none", f"nodule of {size} mm {feature}")
        return
    if history.has_grown:
        growth = f"{subject} that has grown from {min(item.size for item in earlier):.1f} to {latest.size:.1f} mm"
        if {item.texture for item in history.since_absence} not in ({"solid"}, {"ground-glass"}):
            growth += f", with a solid part from {min(item.solid for item in earlier):.1f} to {latest.solid:.1f} mm"
        if latest.texture == "ground-glass" or earlier[0].texture == "ground-glass":
            yield Advice("resection", growth)
        else:
            yield Advice("work-up", f"{growth}, which the table does not cover")
    if size < FOLLOWED_FROM_MM:
        yield Advice("optional" if latest.texture == "solid" else "none", f"{subject} (under 6 mm)")
        if history.is_new and (latest.texture == "part-solid" or latest.solid >= NEW_SOLID["3"]):
            yield Advice(latest.texture, f"{subject}, which the table does not cover")
    elif latest.texture == "solid":
        is_large = size > LARGE_OVER_MM
        yield Advice("large", f"{subject} (over 8 mm)") if is_large else Advice("solid", f"{subject} (6 to 8 mm)")
    elif latest.texture == "ground-glass":
        yield Advice("ground glass", f"{subject} (6 mm or more)")
    elif solid < FOLLOWED_FROM_MM:
        yield Advice("part-solid", f"{subject} (6 mm or more) with a solid part of {solid} mm (under 6 mm)")
    elif any(item.solid and latest.day - item.day >= THREE_MONTHS for item in earlier):
        yield Advice("work-up", f"{subject} with a lasting solid part of {solid} mm (6 mm or more)")
    elif solid > LARGE_OVER_MM:
        yield Advice("large solid part", f"{subject} with a solid part of {solid} mm (over 8 mm)")
    else:
        yield Advice("solid part", f"{subject} with a solid part of {solid} mm (6 to 8 mm)")


def _among(finding: Finding, findings: Sequence[Finding]) -> Iterator[Advice]:
    """The table's rows for several solid, or several subsolid, nodules. Benign ones do not count."""
    is_solid, size = finding.texture == "solid", _whole(finding.size_mm)
    alike = [other for other in findings if (other.texture == "solid") == is_solid and not _is_benign(other)]
    if len(alike) < 2 or _is_benign(finding):
        return
    subject = f"one of {len(alike)} {'solid' if is_solid else 'subsolid'} nodules, of {size} mm"
    if size >= FOLLOWED_FROM_MM:
        yield Advice("several solid" if is_solid else "several subsolid", f"{subject} (6 mm or more)")
    elif not is_solid:
        yield Advice("small subsolid", f"{subject} (under 6 mm)")


def _is_benign(finding: Finding) -> bool:
    features = [finding.benign] * bool(finding.benign) + ["calcification"] * finding.calcified
    return any(find_benign_conflict(finding, feature) is None for feature in features)


def _most_urgent(advices: Iterable[Advice]) -> Advice:
    return max(advices, key=lambda advice: list(_STEPS).index(advice.step))


def _whole(size_mm: float) -> int:
    """Rounded half up."""
    return math.floor(size_mm + 0.5)
