"""Which of a prior's findings a nodule may be, when the images cannot tell."""

from __future__ import annotations

import math
from collections.abc import Sequence

from data_prep.geometry import Point
from nodule_cad.clinical.lung_rads import grew
from nodule_cad.store.results import Finding

_MAX_REGISTRATION_ERROR_MM = 40.0  # At a position where the vessels do not match.
_MAX_FISSURE_ERROR_MM = 15.0


def select_plausible_priors(finding: Finding, priors: Sequence[Finding], position: Point | None) -> list[Finding]:
    """Select the `priors` near `position`, which is in their frame. Without it, select those in the same lobe."""
    if position is None:
        return [prior for prior in priors if _may_share_lobe(finding, prior)]
    max_distance_mm = _MAX_REGISTRATION_ERROR_MM + finding.diameter_mm / 2
    return [prior for prior in priors if math.dist(position, prior.center_lps_mm) <= max_distance_mm]


def select_calcified_matches(finding: Finding, findings: Sequence[Finding], priors: Sequence[Finding]) -> list[Finding]:
    """Select the calcified `priors` of the size of `finding`, if they account for all such nodules among `findings`.

    Calcification does not resolve, so `finding` is then one of them, and is neither new nor any other prior nodule.
    """

    def is_similar(other: Finding) -> bool:
        has_same_size = not grew(other.size_mm, finding.size_mm) and not grew(finding.size_mm, other.size_mm)
        return finding.calcified and other.calcified and has_same_size and _may_share_lobe(finding, other)

    matches = list(filter(is_similar, priors))
    return matches if len(matches) >= sum(map(is_similar, findings)) else []


def _may_share_lobe(first: Finding, second: Finding) -> bool:
    if first.side and second.side and first.side != second.side:
        return False
    is_lobe_certain = all(
        finding.lobe and not finding.other_lobe and "lobe" not in (finding.machine or {}) for finding in (first, second)
    )
    fissure_distance_mm = (first.fissure_distance_mm or 0) + (second.fissure_distance_mm or 0)
    return not is_lobe_certain or first.lobe == second.lobe or fissure_distance_mm <= _MAX_FISSURE_ERROR_MM
