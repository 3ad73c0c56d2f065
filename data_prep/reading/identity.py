"""Whose scan a series is, and of which study, as far as its headers can be believed."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import TYPE_CHECKING, NamedTuple

from pydicom import Dataset

from data_prep.errors import InputError
from data_prep.reading.dicom_values import is_uid, text

if TYPE_CHECKING:
    from data_prep.reading.scan import Scan

_DATES = ("StudyDate", "SeriesDate", "AcquisitionDate")
TAGS = (
    *("PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", *_DATES),
    *("ConvolutionKernel", "AcquisitionNumber", "AcquisitionTime", "SeriesDescription"),
)

# Date-shifting anonymizers produce years from the 1950s to the 2200s, so only years far outside that are placeholders.
_MIN_YEAR, _MAX_YEAR = 1905, 2299
_UNIX_EPOCH_DATES = (date(1969, 12, 31), date(1970, 1, 1))
_GENERATED_ISSUER_PREFIX = "DCM4CHEE."  # dcm4chee fills an empty issuer with hashes of the name and the birth date.
_EXPIRATION = re.compile(r"(?<![A-Z])(EXP(?![A-Z])|EXPIR|EXSP|ESPIR|EXHAL)")
_INSPIRATION = re.compile(r"(?<![A-Z])(INS(?![A-Z])|INSP|INHAL)")

# What anonymisers write for everybody, without its spaces and punctuation.
_PLACEHOLDER = re.compile(
    "(anon|anonym(ous|i[sz]ed)?|deidentified|unknown|removed|redacted|hidden|dummy|default|empty|blank|no|not?available"
    "|none|null|na|0*|x*)?(patient|pat|subject)?(id)?"
)


@dataclass(frozen=True, slots=True)
class Identity:
    """The header values that assign a series to a patient, a study and an acquisition. Unknown values are empty.

    `day` is YYYY-MM-DD and `sex` is "F" or "M". `birth_date_hash` is unsalted, so it must stay out of shared outputs.
    `acquisition` is equal for reconstructions of the same raw data. `is_expiratory` is from SeriesDescription.
    """

    patient_id: str = ""
    issuer: str = ""
    study_uid: str = ""
    day: str = ""
    birth_date_hash: str = ""
    sex: str = ""
    kernel: str = ""
    acquisition: str = ""
    is_expiratory: bool = False

    def __post_init__(self) -> None:
        """Clear the values that carry no information, also in an identity that an earlier release stored."""
        if self.issuer.startswith(_GENERATED_ISSUER_PREFIX):
            object.__setattr__(self, "issuer", "")
        if self.day and is_placeholder_date(date.fromisoformat(self.day)):
            object.__setattr__(self, "day", "")

    @classmethod
    def of(cls, header: Dataset) -> Identity:
        study_uid, day = text(header, "StudyInstanceUID"), study_date(header)
        birth_date, sex = _parse_date(text(header, "PatientBirthDate")), text(header, "PatientSex").upper()[:1]
        description = text(header, "SeriesDescription").upper()
        return cls(
            patient_id=stated_patient_id(header),
            issuer=text(header, "IssuerOfPatientID"),
            study_uid=study_uid if is_uid(study_uid) else "",
            day=day.isoformat() if day else "",
            birth_date_hash=hashlib.sha256(birth_date.isoformat().encode()).hexdigest()[:12] if birth_date else "",
            sex=sex if sex in ("F", "M") else "",
            kernel=text(header, "ConvolutionKernel"),
            acquisition=f"{text(header, 'AcquisitionTime')[:6]} {text(header, 'AcquisitionNumber')}".strip(),
            is_expiratory=bool(_EXPIRATION.search(description)) and not _INSPIRATION.search(description),
        )

    @classmethod
    def shared_by(cls, slices: Sequence[Identity]) -> Identity:
        """Combine the identities of a series' slices. A placeholder patient id is cleared."""
        patient_ids = shared_ids(identity.patient_id for identity in slices)
        has_patient_id = len(patient_ids) == 1 and not is_placeholder(patient_ids[0])
        acquisition = min(identity.acquisition for identity in slices)
        return replace(slices[0], patient_id=patient_ids[0] if has_patient_id else "", acquisition=acquisition)

    @property
    def exam_key(self) -> tuple[str, str, str]:
        return self.patient_id, self.study_uid, self.day

    @property
    def demographics(self) -> Demographics:
        return Demographics(self.birth_date_hash, self.sex)


class Demographics(NamedTuple):
    """The header values that confirm or contradict a patient id. Unknown values are empty."""

    birth_date_hash: str
    sex: str

    def contradicts(self, other: Demographics) -> bool:
        return any(first and second and first != second for first, second in zip(self, other, strict=True))

    def confirms(self, other: Demographics) -> bool:
        return all(self) and self == other


def normalize_patient_id(patient_id: str) -> str:
    """Remove letter case, separators and zero padding: `P-0042`, `p 42` and `P0042` give the same value."""
    tokens = re.findall(r"\d+|[^\W\d_]+", patient_id.casefold())
    return " ".join(token.lstrip("0") or "0" for token in tokens) or patient_id


def validate_same_patient(scan: Scan, prior: Scan) -> None:
    """Raise `InputError` if the headers of `scan` and `prior` indicate two different patients."""
    current, previous = (
        (Identity.of(item.dicom.headers[0]) if item.dicom else Identity()).demographics for item in (scan, prior)
    )
    if scan.patient_id and prior.patient_id and scan.patient_id != prior.patient_id:
        is_variant = normalize_patient_id(scan.patient_id) == normalize_patient_id(prior.patient_id)
        if not (is_variant and current.confirms(previous)):
            raise InputError("its patient id differs from the prior's. Give an earlier scan of the same patient.")
    if current.contradicts(previous):
        raise InputError(
            "its PatientBirthDate or PatientSex differs from the prior's. Give an earlier scan of the same patient."
        )


def stated_patient_id(header: Dataset) -> str:
    return str(header.get("PatientID") or "").strip()


def shared_ids(of_each_slice: Iterable[str]) -> list[str]:
    """Some anonymisers give each slice another id, so one counts only if two slices have it."""
    return [patient for patient, count in Counter(of_each_slice).items() if patient and count > 1]


def is_placeholder(patient_id: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", patient_id).casefold()))


def is_placeholder_date(day: date) -> bool:
    """Return whether `day` is a default or dummy value, such as 0001-01-01, 1899-12-30, 1970-01-01 or 9999-12-31."""
    return not _MIN_YEAR <= day.year <= _MAX_YEAR or day in _UNIX_EPOCH_DATES


def study_date(header: Dataset) -> date | None:
    return next(filter(None, (_parse_date(text(header, keyword)) for keyword in _DATES)), None)


def _parse_date(value: str) -> date | None:
    """Parse a DICOM date. Return None if `value` is empty, malformed or a placeholder."""
    try:
        day = datetime.strptime(re.sub(r"^(\d{4})[-./](\d\d)[-./](\d\d)$", r"\1\2\3", value), "%Y%m%d").date()
    except ValueError:
        return None
    return None if is_placeholder_date(day) else day
