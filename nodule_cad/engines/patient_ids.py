"""Grouping scans by patient, and naming each patient. The result does not depend on the order of the scans."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import date
from typing import NamedTuple

from data_prep.annotations.patients import Facts, Patients
from data_prep.errors import InputError
from data_prep.grouping import group_by
from data_prep.reading.identity import Demographics, is_placeholder_date, normalize_patient_id
from data_prep.reading.sources import short_hash
from nodule_cad.store.register import Entry, Register

_REMEDY = "If they are one patient, give both the same patient in the patients table, each row with its seriesuid."
_CONFLICT_WARNING = (
    f"Another scan has the same PatientID but another birth date or sex, so the two were not compared. {_REMEDY}"
)
_VARIANT_WARNING = (
    "Another scan has the same or a similar PatientID, but another issuer, spelling or patients table row, and birth "
    f"date and sex do not confirm one patient, so the two were not compared. {_REMEDY}"
)
_OVERRIDE_WARNING = "The patients table assigns it to the same patient as a scan with another birth date or sex."


class _Person(NamedTuple):
    """`patient_id` is empty for a study without one. `issuer` is then a hash of the study."""

    patient_id: str
    issuer: str
    demographics: Demographics


def assign_patients(
    entries: Sequence[Entry], patients: Patients | None, register: Register, *, header_ids: bool
) -> list[Entry]:
    """Set each entry's `patient`, `date`, `listed`, `table_error` and `warnings`.

    Args:
        patients: The table in force. With None, entries keep the rows that a version 1 register stored.
        header_ids: Name patients by their PatientID instead of a code.
    """
    persons = _identify_persons(entries)
    entries_by_person = group_by(entries, lambda entry: persons[entry.id])
    persons_by_id = group_by(entries_by_person, lambda person: person.patient_id or person.issuer)
    assigned = {}
    for person, person_entries in entries_by_person.items():
        namesakes = persons_by_id[person.patient_id or person.issuer]
        # A row that is keyed by a PatientID cannot be attributed if two people have that id.
        is_ambiguous = any(person.demographics.contradicts(other.demographics) for other in namesakes)
        table_ids = [""] if is_ambiguous else sorted({entry.identity.patient_id for entry in person_entries})
        listed = [_apply_table(entry, patients, table_ids, None) for entry in person_entries]
        user_ids = {entry.listed["patient"] for entry in listed if "patient" in entry.listed and person.patient_id}
        for entry in listed:
            if "patient" in entry.listed:
                entry = replace(entry, patient=entry.listed["patient"])
            elif len(user_ids) == 1:
                entry = replace(_apply_table(entry, patients, table_ids, min(user_ids)), patient=min(user_ids))
            else:
                entry = replace(entry, patient=_name_person(person, namesakes, register, header_ids))
            assigned[entry.id] = replace(entry, date=_get_date(entry))
    return _add_warnings([assigned[entry.id] for entry in entries])


def _identify_persons(entries: Sequence[Entry]) -> dict[str, _Person]:
    """Split each PatientID by issuer, birth date and sex. Then join the ids that birth date and sex confirm."""
    issuers: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        issuers[entry.identity.patient_id].update(filter(None, [entry.identity.issuer]))

    def get_header_key(entry: Entry) -> tuple[str, str]:
        identity = entry.identity
        if not identity.patient_id:
            return "", short_hash((identity.study_uid, identity.day) if identity.study_uid else entry.id)[:12]
        # Many exports drop the issuer, so it counts only if the id occurs with several.
        return identity.patient_id, identity.issuer if len(issuers[identity.patient_id]) > 1 else ""

    persons: dict[str, _Person] = {}
    for key, key_entries in group_by(entries, get_header_key).items():
        known = {entry.identity.demographics for entry in key_entries}
        persons |= {entry.id: _Person(*key, _complete(entry.identity.demographics, known)) for entry in key_entries}
    confirmed = {person for person in persons.values() if person.patient_id and all(person.demographics)}
    variants = group_by(confirmed, lambda person: (normalize_patient_id(person.patient_id), person.demographics))
    canonical = {person: min(group) for group in variants.values() for person in group}
    return {scan_id: canonical.get(person, person) for scan_id, person in persons.items()}


def _complete(demographics: Demographics, known: Collection[Demographics]) -> Demographics:
    """Fill in the unknown values from the compatible scans with the same id, unless those contradict each other."""
    compatible = [other for other in known if not demographics.contradicts(other)]
    if any(first.contradicts(second) for first in compatible for second in compatible):
        return demographics
    completed = Demographics(*map(max, zip(*compatible, strict=True)))
    return completed if completed == demographics else _complete(completed, known)


def _name_person(person: _Person, namesakes: Sequence[_Person], register: Register, header_ids: bool) -> str:
    """The issuer, birth date and sex enter the name only where they tell two people apart, the last two as a code."""
    issuer_counts = Counter(other.issuer for other in namesakes)
    suffix = f"-{register.code(*map(str, person))[-6:]}" if issuer_counts[person.issuer] > 1 else ""
    if not person.patient_id:
        return f"unknown-{person.issuer}{suffix}"
    parts = (person.patient_id, person.issuer) if len(issuer_counts) > 1 else (person.patient_id,)
    return ("^^^".join(parts) if header_ids else register.code(*parts)) + suffix


def _apply_table(entry: Entry, patients: Patients | None, header_ids: Sequence[str], user_id: str | None) -> Entry:
    if patients is None:
        return entry
    try:
        if patients.about(entry.id, None):  # The scan's own row replaces those of an earlier table.
            entry = replace(entry, retained_facts={}, retained_table="")
        user_id = user_id or entry.retained_facts.get("patient")
        facts: Facts = max((patients.about(entry.id, header_id, user_id) for header_id in header_ids), key=len)
    except InputError as error:
        return replace(entry, listed={}, table_error=str(error))
    return replace(entry, listed=entry.retained_facts | facts, table_error="")


def _get_date(entry: Entry) -> str | None:
    listed_date = entry.listed.get("date")
    if listed_date and not is_placeholder_date(date.fromisoformat(listed_date)):
        return str(listed_date)
    return entry.identity.day or None


def _add_warnings(entries: Sequence[Entry]) -> list[Entry]:
    similar = group_by(entries, lambda entry: normalize_patient_id(entry.identity.patient_id))
    by_patient = group_by(entries, lambda entry: entry.patient)

    def find_warnings(entry: Entry) -> Iterator[str]:
        patient_id, demographics = entry.identity.patient_id, entry.identity.demographics
        for other in similar[normalize_patient_id(patient_id)] if patient_id else ():
            if other.patient == entry.patient or ("patient" in entry.listed and "patient" in other.listed):
                continue
            issuers = {entry.identity.issuer, other.identity.issuer} - {""}
            if not demographics.contradicts(other.identity.demographics):
                yield _VARIANT_WARNING
            elif patient_id == other.identity.patient_id and len(issuers) < 2:
                yield _CONFLICT_WARNING
        if any(demographics.contradicts(other.identity.demographics) for other in by_patient[entry.patient]):
            yield _OVERRIDE_WARNING

    return [replace(entry, warnings=sorted(set(find_warnings(entry)))) for entry in entries]
