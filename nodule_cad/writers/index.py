"""The list of all patients and their scans, with the most urgent first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from data_prep.reading.discovery import UNREAD_FORMAT
from nodule_cad.clinical.lung_rads import ORDER
from nodule_cad.store.results import Finding, Outcome, Result
from nodule_cad.writers.pages import render, scan_name

NOT_SEARCHED, NOT_COMPARED, SKIPPED = "not searched", "not compared", "skipped"
_URGENCY = (SKIPPED, *ORDER[:2], NOT_COMPARED, *ORDER[2:], NOT_SEARCHED)
PAGE = 200  # Patients that are shown at first. A browser is slow to lay out thousands.


@dataclass(frozen=True, eq=False)
class Row:
    outcome: Outcome

    @property
    def name(self) -> str:
        return scan_name(self.outcome.source, self.outcome.patient, self.outcome.date)

    @cached_property
    def state(self) -> str:
        """Its category, or why it has none. A file in a format that is not read may well hold a scan."""
        if result := self.outcome.result:
            return result.lung_rads or SKIPPED
        is_no_scan = self.outcome.status == "skipped" and UNREAD_FORMAT not in self.outcome.message
        return SKIPPED if is_no_scan else NOT_SEARCHED

    @property
    def uncompared_nodules(self) -> tuple[Finding, ...]:
        return self.outcome.result.not_compared if self.outcome.result else ()

    @cached_property
    def largest_mm(self) -> float:
        """The largest size among its findings and the prior nodules that were not compared."""
        findings = self.outcome.result.findings if self.outcome.result else ()
        return max((finding.size_mm for finding in (*findings, *self.uncompared_nodules)), default=0)

    @property
    def needs_review(self) -> bool:
        """Whether it is unsigned, was not analyzed, or has a prior nodule that was not compared."""
        if result := self.outcome.result:
            return not result.reviewed or bool(self.uncompared_nodules)
        return self.state == NOT_SEARCHED

    @cached_property
    def changes(self) -> list[str]:
        return _changes(self.outcome.result) if self.outcome.result else []

    @property
    def urgency(self) -> tuple[int, bool, float]:
        return _URGENCY.index(self.state), bool(self.changes), self.largest_mm


@dataclass(frozen=True)
class Group:
    """One patient's rows, latest first."""

    rows: list[Row]

    @cached_property
    def current_rows(self) -> list[Row]:
        """The rows that no later exam has followed up. Only a primary series with a result can be followed up."""
        dates = [row.outcome.date if row.outcome.result and row.outcome.primary else None for row in self.rows]
        latest_date = max(filter(None, dates), default=None)
        return [row for row, date in zip(self.rows, dates, strict=True) if date in (None, latest_date)]

    @cached_property
    def states(self) -> list[str]:
        """The distinct states of `current_rows`, most urgent first. `SKIPPED` is listed only if it is the only one."""
        states = {row.state for row in self.current_rows} - {SKIPPED}
        if any(row.uncompared_nodules for row in self.current_rows):
            states.add(NOT_COMPARED)
        return sorted(states, key=_URGENCY.index, reverse=True) or [SKIPPED]

    @property
    def largest_mm(self) -> float:
        return max(row.largest_mm for row in self.current_rows)

    @property
    def has_changes(self) -> bool:
        return any(row.changes for row in self.current_rows)

    @property
    def needs_review(self) -> bool:
        """An uncompared nodule of an earlier exam does not count: the current exam carries it until it is resolved."""
        is_unsigned = any(row.outcome.result and not row.outcome.result.reviewed for row in self.rows)
        return is_unsigned or any(row.needs_review for row in self.current_rows)

    @property
    def urgency(self) -> tuple[bool, int, bool, float]:
        """The sort key: a series that was not analyzed comes first, and does not mask the patient's category."""
        category_rank = max((_URGENCY.index(state) for state in self.states if state != NOT_SEARCHED), default=0)
        return NOT_SEARCHED in self.states, category_rank, self.has_changes, self.largest_mm


def groups_of(outcomes: Sequence[Outcome]) -> list[Group]:
    rows: dict[object, list[Row]] = defaultdict(list)
    for index, outcome in enumerate(outcomes):
        rows[outcome.patient or index].append(Row(outcome))
    groups = [
        Group(sorted(own, key=lambda row: (row.outcome.date or "", row.urgency), reverse=True)) for own in rows.values()
    ]
    return sorted(groups, key=lambda group: group.urgency, reverse=True)


def index_page(outcomes: Sequence[Outcome], page_of_a_scan: str = "report.html") -> str:
    groups = groups_of(outcomes)
    counts = Counter(state for group in groups for state in group.states)
    results = [outcome.result for outcome in outcomes if outcome.result]
    return render(
        "index.html",
        groups=groups,
        counts={state: counts[state] for state in reversed(_URGENCY) if counts[state]},
        patients=sum(bool(group.rows[0].outcome.patient) for group in groups),
        searched=len(results),
        reviewed=sum(result.reviewed for result in results),
        not_searched=sum(row.state == NOT_SEARCHED for group in groups for row in group.rows),
        page=PAGE,
        page_of_a_scan=page_of_a_scan,
    )


def _changes(result: Result) -> list[str]:
    said = []
    for finding in sorted(result.findings, key=lambda finding: -finding.size_mm):
        if finding.change and finding.change.status == "new":
            said.append(f"New: {finding.size_mm:.1f} mm")
        elif finding.change and finding.change.status == "growing":
            said.append(f"Grew: {finding.change.prior_size_mm:.1f} to {finding.size_mm:.1f} mm")
    return said
