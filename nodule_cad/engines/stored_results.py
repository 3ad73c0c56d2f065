"""Deciding whether a stored result must be kept, when it is recomputed without the images of an earlier scan."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from data_prep.errors import InputError
from nodule_cad.clinical.lung_rads import ORDER
from nodule_cad.store.results import Finding, Result


class StoredResultKeptError(InputError):
    """The stored result has a comparison with the scans `missing_ids`, which cannot be repeated."""

    missing_ids: Sequence[str] = ()

    @classmethod
    def from_unread_scans(cls, unread: Mapping[str, str]) -> StoredResultKeptError:
        """`unread` maps each scan id to the scan's date and the reason why it is unreadable."""
        error = cls(f"its result depends on the scan of {min(unread.values())}")
        error.missing_ids = sorted(unread)
        return error


def is_lowered(result: Result, stored: Result, missing_ids: Collection[str]) -> bool:
    """Return whether `result` rates a nodule lower than `stored` did from a comparison with one of `missing_ids`.

    A nodule that a reader has since edited or rejected does not count, nor does any if the exam's category has risen.
    """
    if _get_rank(result.lung_rads) > _get_rank(stored.lung_rads):
        return False
    compared = [old for old in stored.findings if any(sighting.seriesuid in missing_ids for sighting in old.history)]
    return any(
        _get_rank(new.lung_rads) < _get_rank(old.lung_rads) and not _is_edited(new, old)
        for old in compared
        for new in result.findings
        if old.holds(new.center_lps_mm)
    )


def has_same_findings(result: Result, stored: Result) -> bool:
    """Return whether `result` has the same scan, options, corrections and nodules as `stored`, comparisons aside."""
    names = ["seriesuid", "patient", "date", "revision", "mode", "guideline"]
    if result.weights == stored.weights:  # Other weights have another calibrated threshold.
        names.append("threshold")
    if any(getattr(result, name) != getattr(stored, name) for name in names):
        return False
    return all(any(old.holds(new.center_lps_mm) for old in stored.findings) for new in result.findings)


def restrict_history(result: Result, prior_ids: Collection[str]) -> Result:
    """Remove what a kept `result` records of scans other than itself and `prior_ids`, such as another patient's."""

    def restrict_finding(finding: Finding, own_count: int) -> Finding:
        split_index = len(finding.history) - own_count
        earlier = [sighting for sighting in finding.history[:split_index] if sighting.seriesuid in prior_ids]
        return replace(finding, history=(*earlier, *finding.history[split_index:]))

    gone = [(finding, restrict_finding(finding, own_count=0)) for finding in result.gone]
    return replace(
        result,
        findings=tuple(restrict_finding(finding, own_count=1) for finding in result.findings),
        rejected=tuple(restrict_finding(finding, own_count=1) for finding in result.rejected),
        gone=tuple(restricted for finding, restricted in gone if restricted.history or not finding.history),
    )


def _get_rank(category: str | None) -> int:
    return ORDER.index(category) if category in ORDER else -1


def _is_edited(new: Finding, old: Finding) -> bool:
    has_edit = any(finding.machine or finding.benign for finding in (new, old))
    return has_edit and any(
        getattr(new, name) != getattr(old, name) for name in ("size_mm", "solid_mm", "texture", "benign")
    )
