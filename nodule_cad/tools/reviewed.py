"""The reviewed scans of output folders, as jobs for `prepare`."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_prep.annotations.tables import TEXTURE_RATINGS, Sphere
from data_prep.errors import InputError
from data_prep.training_set.jobs import Job
from data_prep.training_set.splits import pseudonym
from nodule_cad.store.corrections import Corrections
from nodule_cad.store.register import Entry, Register
from nodule_cad.store.remembered import Remembered
from nodule_cad.store.results import Finding
from nodule_cad.writers.scan_folder import EDITED, RECORD, ScanFolder


def reviewed_jobs(outputs: Sequence[Path]) -> list[Job]:
    """Only a scan that was marked as reviewed says where there is no nodule, so all others are left out."""
    jobs: dict[str, Job] = {}
    for output in outputs:
        register = Register(output)
        entries = [entry for entry in register.entries().values() if entry.status == "ok"]
        patients = _patients(entries)
        own = [
            job for entry in entries if (job := _job(output, Remembered.of(entry, register), patients[entry.patient]))
        ]
        print(f"{output}: {len(own)} of {len(entries)} scans are reviewed.", file=sys.stderr)
        if twice := jobs.keys() & {job.seriesuid for job in own}:
            raise InputError(f"{min(twice)} was reviewed in two of the folders. Give one of them.")
        jobs |= {job.seriesuid: job for job in own}
    if not jobs:
        raise InputError("No scan is marked as reviewed. Do that in 'nodule-cad review', or with 'correct --reviewed'.")
    return [jobs[name] for name in sorted(jobs)]


def _patients(entries: Sequence[Entry]) -> dict[str, str]:
    """As `prepare` names a patient by itself, so that the guard against testing on trained patients knows them."""
    with_ids = sorted((entry for entry in entries if entry.identity.patient_id), key=lambda e: e.identity.patient_id)
    by_header = {entry.patient: pseudonym(entry.identity.patient_id) for entry in with_ids}
    return {entry.patient: by_header.get(entry.patient) or pseudonym(entry.patient) for entry in entries}


def _job(output: Path, source: Remembered, patient: str) -> Job | None:
    folder = ScanFolder(output, source)
    if not (corrections := Corrections.load(folder.path)).log:
        return None
    if not folder.has_own_result or (result := folder.result()[0]).revision != corrections.revision:
        raise InputError(f"{folder.path / RECORD} was edited, or lacks the latest corrections. {EDITED}")
    if not result.reviewed:
        return None
    mask = folder.path / "nodules.nii.gz"
    has_outlines = result.findings and mask.exists() and mask not in folder.in_the_way(["masks"])
    places = {"nodules": _spheres(result.findings), "rejected": _spheres(result.rejected)}
    return Job(source, source.id, patient, listed=True, labels=mask if has_outlines else None, **places)  # type: ignore[arg-type]


def _spheres(findings: Iterable[Finding]) -> list[Sphere]:
    return [Sphere(one.center_lps_mm, one.diameter_mm, TEXTURE_RATINGS[one.texture]) for one in findings]
