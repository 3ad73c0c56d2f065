"""Findings in a radiologist's words, to paste into a report."""

from nodule_cad.clinical.advice import most_serious_first
from nodule_cad.store.results import GUIDELINE_NAMES, LOBE_NAMES, MASS_OVER_MM, Finding, Result


def paragraph(result: Result) -> str:
    """It carries the warnings, since it travels without the report."""
    rated = result.guideline == "lung-rads"
    nodules = [
        f"Nodule {finding.number}: {sentence(finding, rated=rated)}" for finding in most_serious_first(result.findings)
    ]
    gone = [
        f"The prior's {finding.size_mm:.1f} mm nodule in {place(finding)} "
        f"is gone{', according to a reader' * bool(finding.review)}."
        for finding in result.gone
        if not finding.is_not_compared
    ]
    verdict = f"Lung-RADS {result.lung_rads}" if rated else GUIDELINE_NAMES["fleischner"]
    advice = f"{verdict} ({result.recommendation_rule}). {result.recommendation}"
    return " ".join([*nodules, *gone, advice, *result.warnings, result.review_note])


def format_not_compared(finding: Finding) -> str:
    """Format the warning for a prior nodule that was neither found again nor shown to be absent."""
    position = ", ".join(f"{value:.1f}" for value in finding.center_lps_mm)
    return (
        f"The {finding.size_mm:.1f} mm nodule of {finding.history[-1].date} in {place(finding)} was not compared "
        f"(track {finding.track}, LPS {position}). Its last category and recommendation apply until a later scan "
        "accounts for it, or a reader uses 'resolve' in review or correct."
    )


def sentence(finding: Finding, *, rated: bool) -> str:
    traits = ["calcified"] * finding.calcified + ["spiculated"] * bool(finding.spiculated) + [finding.texture]
    kind = "mass" if finding.size_mm > MASS_OVER_MM else "nodule"
    subject = f"{finding.size_mm:.1f} mm {' '.join(traits)} {kind}"
    if finding.texture == "part-solid":
        subject += f" with a {finding.solid_mm:.1f} mm solid part"
    parts = [f"{subject} in {place(finding)}", f"slice {finding.slice_number}"]
    if finding.measurement_plane != "axial":
        parts.append(f"measured in the {finding.measurement_plane} plane")
    if finding.texture == "part-solid" and finding.solid_measurement_plane != "axial":
        parts.append(f"solid part measured in the {finding.solid_measurement_plane} plane")
    if change := finding.change:
        details = [f"from {change.prior_size_mm:.1f} mm"] if change.prior_size_mm else []
        if finding.history and (size_change_mm := finding.history[-1].size_change_mm) is not None:
            details.append(f"{size_change_mm:+.1f} mm between like measurements")
        parts.append(change.status + f" ({'; '.join(details)})" * bool(details))
    if risk_text := risk(finding):
        parts.append(f"Brock risk {risk_text}")
    if rated:
        parts.append(f"Lung-RADS {finding.lung_rads}")
    if finding.review:
        parts.append(f"{'corrected' if finding.machine else finding.review} by a reader")
    return ", ".join(parts) + "."


def place(finding: Finding) -> str:
    if finding.lobe and finding.other_lobe:
        return f"the {LOBE_NAMES[finding.lobe]} or, near a fissure, the {LOBE_NAMES[finding.other_lobe]}"
    if finding.lobe:
        return f"the {LOBE_NAMES[finding.lobe]}"
    return f"the {finding.side} lung" if finding.side else "the searched volume"


def risk(finding: Finding) -> str:
    """Empty where the model gives none."""
    if finding.brock_low is None or finding.brock_high is None:
        return ""
    return " to ".join(dict.fromkeys(map(_percent, (finding.brock_low, finding.brock_high))))


def _percent(share: float) -> str:
    return "under 0.1%" if share < 0.001 else f"{share:.{1 if share < 0.1 else 0}%}"
