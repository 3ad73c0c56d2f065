"""The content of a result that a reader's sign-off covers. It is stored with the sign-off in `corrections.json`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from data_prep.geometry import Point, as_point
from nodule_cad.store.results import Finding, Result

# Other weights or another device move a finding and its size slightly. Categories are compared exactly.
_POSITION_TOLERANCE_MM, _SIZE_TOLERANCE_MM = 3.0, 1.5


@dataclass(frozen=True, kw_only=True)
class SignedFinding:
    center_lps_mm: Point
    size_mm: float
    solid_mm: float
    texture: str
    lobe: str | None
    lung_rads: str
    change_status: str | None

    @classmethod
    def from_finding(cls, finding: Finding) -> SignedFinding:
        return cls(
            center_lps_mm=as_point(finding.center_lps_mm),
            size_mm=finding.size_mm,
            solid_mm=finding.solid_mm,
            texture=finding.texture,
            lobe=finding.lobe,
            lung_rads=finding.lung_rads,
            change_status=finding.change.status if finding.change else None,
        )

    def matches(self, other: SignedFinding) -> bool:
        distance_mm = math.dist(self.center_lps_mm, other.center_lps_mm)
        return (
            distance_mm <= max(_POSITION_TOLERANCE_MM, self.size_mm / 2)
            and max(abs(self.size_mm - other.size_mm), abs(self.solid_mm - other.solid_mm)) <= _SIZE_TOLERANCE_MM
            and (self.texture, self.lobe, self.lung_rads, self.change_status)
            == (other.texture, other.lobe, other.lung_rads, other.change_status)
        )


@dataclass(frozen=True, kw_only=True)
class Signature:
    """`recommendation` is None under Lung-RADS, where the category determines it."""

    findings: tuple[SignedFinding, ...]
    lung_rads: str | None
    recommendation: str | None
    not_compared_count: int

    @classmethod
    def from_result(cls, result: Result) -> Signature:
        return cls(
            findings=tuple(map(SignedFinding.from_finding, result.findings)),
            lung_rads=result.lung_rads,
            recommendation=None if result.guideline == "lung-rads" else result.recommendation,
            not_compared_count=len(result.not_compared),
        )

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Signature:
        rows = ({**row, "center_lps_mm": as_point(row["center_lps_mm"])} for row in content["findings"])
        return cls(**{**content, "findings": tuple(SignedFinding(**row) for row in rows)})

    def matches_findings(self, findings: Sequence[Finding]) -> bool:
        current = list(map(SignedFinding.from_finding, findings))
        return (
            len(current) == len(self.findings)
            and all(any(signed.matches(finding) for finding in current) for signed in self.findings)
            and all(any(signed.matches(finding) for signed in self.findings) for finding in current)
        )

    def describe_difference(self, result: Result) -> str | None:
        """Return the most important difference between the signed content and `result`, or None if they agree."""
        current = Signature.from_result(result)
        if current.lung_rads != self.lung_rads:
            return f"its category has changed from {self.lung_rads} to {current.lung_rads}"
        if not self.matches_findings(result.findings):
            return "its findings have changed"
        if current.not_compared_count > self.not_compared_count:
            return "more prior nodules are not compared"
        return "its recommendation has changed" if current.recommendation != self.recommendation else None
