"""Whom weights were trained on, kept so that the list can travel without naming anyone.

Beside a checkpoint stand three lists: patients, series, and a fingerprint of each scan. What comes from a DICOM header
is not in them, but in the private folder. In a zip, every name that is not public is a code under this user's key.
"""

from __future__ import annotations

import hashlib
import hmac
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import InputError
from data_prep.files import PRIVATE_FOLDER, make_private_directory, write_text
from data_prep.reading.dicom_values import is_uid
from data_prep.training_set.cases import Case
from data_prep.training_set.splits import is_pseudonym, pseudonym

PATIENTS_FILE, SERIES_FILE, SCANS_FILE = "trained_on.txt", "trained_on_series.txt", "trained_on_scans.txt"
LIST_FILES = (PATIENTS_FILE, SERIES_FILE, SCANS_FILE)
_CODE = re.compile("code-[0-9a-f]{24}")

# LIDC-IDRI's patients, the UID root of The Cancer Imaging Archive, and the rest of the shipped weights' data.
_PUBLIC = re.compile(r"LIDC-IDRI-\d{4}|1\.3\.6\.1\.4\.1\.14519\.5\.2\.1\.[\d.]+")
_OTHER_PUBLIC = {
    "1.2.840.113654.2.55.152213567323510401335667353033369857666",
    "1.2.840.113654.2.55.64360087057061878755830205610841224297",
    "COVID-19-NY-SBU-A042359",
    "CPTAC-LSCC-C3N-00247",
    "Lung_Dx-A0126",
    "NLST-100026-T1",
    "NLST-100035-T0",
    "QIN-LSC-0003",
    "QIN-LSC-0009",
    "QIN-LSC-0014",
    "QIN-LSC-0028",
    "QIN-LSC-0049",
    "QIN-LSC-0055",
    "R01-001",
}


@dataclass(frozen=True)
class TrainedOn:
    """Series are listed as well as patients, since a LUNA16 download names no patients."""

    patients: frozenset[str] = frozenset()
    series: frozenset[str] = frozenset()
    scans: frozenset[str] = frozenset()

    @classmethod
    def of(cls, cases: Sequence[Case]) -> TrainedOn:
        patients, series = frozenset(case.patient for case in cases), frozenset(case.seriesuid for case in cases)
        return cls(patients, series, frozenset(_fingerprint(case) for case in cases if not _is_public(case.seriesuid)))

    @classmethod
    def read(cls, folders: Iterable[Path]) -> TrainedOn:
        places = [place for folder in folders for place in (folder, folder / PRIVATE_FOLDER)]

        def lines(name: str) -> frozenset[str]:
            files = [place / name for place in places if (place / name).is_file()]
            return frozenset(line for file in files for line in file.read_text(encoding="utf-8").splitlines())

        return cls(*map(lines, LIST_FILES))

    @classmethod
    def union(cls, lists: Iterable[TrainedOn]) -> TrainedOn:
        result = cls()
        for other in lists:
            result = cls(result.patients | other.patients, result.series | other.series, result.scans | other.scans)
        return result

    def write(self, folder: Path) -> None:
        private = TrainedOn(*(frozenset(filter(_is_from_header, names)) for names in (self.patients, self.series)))
        if private.patients or private.series or (folder / PRIVATE_FOLDER / PATIENTS_FILE).exists():
            make_private_directory(folder)
            for name in (PATIENTS_FILE, SERIES_FILE):
                write_text(folder / PRIVATE_FOLDER / name, private._texts()[name])
        rest = TrainedOn(self.patients - private.patients, self.series - private.series, self.scans)
        for name, text in rest._texts().items():
            write_text(folder / name, text)

    def files_to_share(self) -> dict[str, bytes]:
        """The three lists, with a code for each name that is not public."""
        named = {name for name in self.patients | self.series if not (_is_public(name) or _CODE.fullmatch(name))}
        key = _own_key() if named else b""
        codes = {name: _code(name, key) for name in named}
        patients, series = (
            frozenset(codes.get(name, name) for name in names) for names in (self.patients, self.series)
        )
        return {name: text.encode() for name, text in TrainedOn(patients, series, self.scans)._texts().items()}

    def refuse_seen(self, cases: Sequence[Case], related: Sequence[Case] = ()) -> None:
        """Refuse cases of these patients. `related` are further cases, through which a patient may be recognised."""
        known = self.patients | set(map(pseudonym, self.patients))
        key = _key_file().read_bytes() if _key_file().is_file() else None

        def is_seen(case: Case) -> bool:
            codes = {_code(name, key) for name in (case.patient, case.seriesuid)} if key else set()
            by_name = {case.patient, pseudonym(case.patient), *codes} & known or {case.seriesuid, *codes} & self.series
            return bool(by_name or (self.scans and _fingerprint(case) in self.scans))

        wanted = {case.patient for case in cases}
        patients = {case.patient for case in (*cases, *related) if case.patient in wanted and is_seen(case)}
        if seen := [case for case in cases if case.patient in patients]:
            raise InputError(
                f"The weights were trained on the patients of {len(seen)} of these {len(cases)} cases, such as "
                f"{seen[0].id}. A score on them would mislead. Choose other cases or weights."
            )

    def _texts(self) -> dict[str, str]:
        lists = zip(LIST_FILES, (self.patients, self.series, self.scans), strict=True)
        return {name: "".join(f"{line}\n" for line in sorted(lines)) for name, lines in lists}


def _is_public(name: str) -> bool:
    return name in _OTHER_PUBLIC or bool(_PUBLIC.fullmatch(name))


def _is_from_header(name: str) -> bool:
    """A pseudonym is a plain hash of a patient id. Long hexadecimal text is a UID that an anonymiser hashed."""
    return not _is_public(name) and bool(is_pseudonym(name) or is_uid(name) or re.search("[0-9a-fA-F]{32}", name))


def _fingerprint(case: Case) -> str:
    """Only someone who has the scan itself can make it."""
    image = case.array("image")
    return hmac.new(image[len(image) // 2].tobytes(), case.seriesuid.encode(), hashlib.sha256).hexdigest()[:24]


def _code(name: str, key: bytes) -> str:
    """The same for a patient's id and for its pseudonym."""
    hashed = name if is_pseudonym(name) else pseudonym(name)
    return f"code-{hmac.new(key, hashed.encode(), hashlib.sha256).hexdigest()[:24]}"


def _key_file() -> Path:
    return Path(os.environ.get("NODULE_CAD_KEY") or os.path.expanduser(f"~/{PRIVATE_FOLDER}/key"))


def _own_key() -> bytes:
    file = _key_file()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
            new.write(secrets.token_hex(32))
        key = file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot keep a key in {file} ({error.strerror}). Name another in NODULE_CAD_KEY.") from error
    if len(key) < 32:
        raise InputError(f"The key in {file} is too short to protect anything. Delete it, and a new one is made.")
    return key
