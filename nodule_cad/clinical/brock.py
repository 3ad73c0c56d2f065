"""The Brock model of a nodule's cancer risk (McWilliams et al. 2013), in full and with spiculation."""

from collections.abc import Sequence
from dataclasses import replace

from scipy.special import expit

from data_prep.annotations.patients import Patient
from nodule_cad.store.results import MASS_OVER_MM, Finding

ADULT_AGES = (18, 100)  # An unknown age may be any of these.
MOST_UNSEEN = 20  # Nodules that may lie in lung that was not searched.
_UPPER_LOBES = ("RUL", "LUL")
_TEXTURE = {"solid": 0.0, "part-solid": 0.377, "ground-glass": -0.1276}


def with_risk(finding: Finding, findings: Sequence[Finding], patient: Patient, *, all_seen: bool) -> Finding:
    """The risk spans every value of what is unknown. `all_seen` says that both lungs were wholly searched."""
    if reason := _not_covered(finding, patient):
        return replace(finding, brock_note=f"No risk is given, since the Brock model {reason}.")
    count = sum(not other.calcified for other in findings)
    lobes = [lobe for lobe in (finding.lobe, finding.other_lobe) if lobe]
    terms = {  # Each coefficient, with the values that it may be multiplied by.
        "age": (0.0287, [age - 62 for age in (ADULT_AGES if patient.age is None else [patient.age])]),
        "sex": (0.6011, _possible(patient.is_female)),
        "family history": (0.2961, _possible(patient.family_history)),
        "emphysema": (0.2953, _possible(patient.emphysema)),
        "the lobe": (0.6581, [lobe in _UPPER_LOBES for lobe in lobes] or _possible(None)),
        "spiculation": (0.7729, _possible(finding.spiculated)),
        "the number of nodules": (-0.0824, [count - 4, count - 4 + (0 if all_seen else MOST_UNSEEN)]),
    }
    size = (max(finding.long_axis_mm, finding.size_mm) / 10) ** -0.5 - 1.58113883
    known = -6.7892 - 5.3854 * size + _TEXTURE[finding.texture]
    parts = [[weight * value for value in values] for weight, values in terms.values()]
    low, high = (float(f"{expit(known + sum(map(pick, parts))):.4g}") for pick in (min, max))
    unknown = [name for name, (_, values) in terms.items() if len(set(values)) > 1]
    note = f"The range spans what is unknown: {', '.join(unknown)}." if unknown else ""
    return replace(finding, brock_low=low, brock_high=high, brock_note=note)


def _possible(flag: bool | None) -> list[float]:
    return [0, 1] if flag is None else [flag]


def _not_covered(finding: Finding, patient: Patient) -> str | None:
    if finding.calcified:
        return "does not cover calcified nodules"
    if finding.benign:
        return "does not cover a nodule that a reader found benign"
    if finding.size_mm > MASS_OVER_MM:
        return f"is for nodules, and this is a mass over {MASS_OVER_MM} mm"
    if finding.change and finding.change.status != "not compared":
        return "was fitted to first scans, and takes no account of what the prior shows"
    if patient.age is not None and patient.age < ADULT_AGES[0]:
        return "does not cover this patient's age"
    return None
