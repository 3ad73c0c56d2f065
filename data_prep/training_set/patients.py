"""Grouping the scans of `prepare` by patient, so that no patient is in two splits."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from data_prep.reading.identity import is_placeholder, normalize_patient_id
from data_prep.training_set.jobs import Job
from data_prep.training_set.splits import pseudonym


def assign_patients(
    jobs: Sequence[Job],
    header_ids: Mapping[str, str | None],
    table_patients: Mapping[str, str | None],
    table_spellings: Mapping[str, str],
) -> None:
    """Set each job's `patient`.

    Scans are grouped by normalized PatientID, or by study where that is absent or a placeholder. A scan that no table
    assigns takes the table's patient of its group.

    Args:
        header_ids: The PatientID by source id.
        table_patients: The tables' `patient_id` by seriesuid.
        table_spellings: The tables' `patient_id` by its normalized form.
    """
    patient_ids = {scan_id: value for scan_id, value in header_ids.items() if value and not is_placeholder(value)}
    groups: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[_get_group_key(job, patient_ids.get(job.source.id))].append(job)
    for key, group in groups.items():
        spellings = [patient_ids[job.source.id] for job in group if job.source.id in patient_ids]
        patient = (
            min(filter(None, (table_patients.get(job.seriesuid) for job in group)), default=None)
            or (isinstance(key, str) and table_spellings.get(key))
            or min(filter(None, (job.patient for job in group)), default=None)
            or (pseudonym(min(spellings)) if spellings else min(job.seriesuid for job in group))
        )
        for job in group:
            job.patient = table_patients.get(job.seriesuid) or patient


def _get_group_key(job: Job, patient_id: str | None) -> Hashable:
    if patient_id:
        return normalize_patient_id(patient_id)
    if job.patient:  # From a reviewed output directory, where a patients table may have linked the visits.
        return ("reviewed", job.patient)
    identity = job.source.identity
    if identity.study_uid:
        return ("study", identity.study_uid, identity.day, identity.demographics)
    return ("scan", job.seriesuid)
