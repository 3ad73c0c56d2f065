"""Keeping each patient in one split."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from data_prep.annotations.tables import SPLIT_COLUMNS, read_rows
from data_prep.errors import InputError
from data_prep.reading.identity import normalize_patient_id
from data_prep.reading.sources import short_hash

LEFT_OUT = "reserved"
DEV_SHARE = 0.2
_NAMES = {"train": "train", "training": "train", "test": "test", LEFT_OUT: LEFT_OUT}
_NAMES |= dict.fromkeys(("dev", "val", "valid", "validation"), "dev")


def pseudonym(patient_id: str) -> str:
    """Keeps an id from a header out of messages. It is a plain hash, so it must stay as private as the scans."""
    return f"patient-{short_hash(patient_id)}"


def is_pseudonym(name: str) -> bool:
    return bool(re.fullmatch("patient-[0-9a-f]{16}", name))


@dataclass
class Splits:
    patient_of_scan: dict[str, str] = field(default_factory=dict)
    split_of_patient: dict[str, str] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)  # The tables' first spelling of each normalized patient id.

    def read(self, paths: Iterable[Path], *, has_other_columns: bool = False) -> None:
        """Take what the tables say in the columns `seriesuid`, `patient_id` and `split`."""
        for path in paths:
            for row in read_rows(path, ("seriesuid",), SPLIT_COLUMNS, ignored=None if has_other_columns else ()):
                scan_id = row.text("seriesuid")
                if patient := row.get("patient_id"):
                    patient = self.spellings.setdefault(normalize_patient_id(patient), patient)
                    if self.patient_of_scan.setdefault(scan_id, patient) != patient:
                        raise row.error(f"{scan_id} is listed for two patients. Keep one.")
                if name := row.get("split").lower():
                    if name not in _NAMES:
                        raise row.error(f"split is {name!r}. Use train, dev, test or {LEFT_OUT}.")
                    self.assign(self.patient_of_scan.get(scan_id, scan_id), _NAMES[name])

    def assign(self, patient: str, split: str) -> None:
        if (other := self.split_of_patient.setdefault(patient, split)) != split:
            raise InputError(f"Patient {patient} is in two splits, {other} and {split}. Keep each patient in one.")

    def fill_in(self, patients: set[str]) -> None:
        """Split the patients by a hash of their id, so that adding data moves nobody. Neither split stays empty."""
        ranks = {patient: int(short_hash(patient), 16) / 16**16 for patient in patients - self.split_of_patient.keys()}
        order = sorted(ranks, key=ranks.__getitem__)
        dev = min(max(sum(rank < DEV_SHARE for rank in ranks.values()), 1), len(order) - 1)
        for index, patient in enumerate(order):
            self.assign(patient, "dev" if index < dev else "train")
