"""Copying the patient and study attributes of a source image, so that a PACS files a result with its source."""

from __future__ import annotations

import unicodedata
from contextlib import suppress
from dataclasses import dataclass

from pydicom import DataElement, Dataset, config
from pydicom.charset import convert_encodings, encode_string
from pydicom.datadict import dictionary_VR
from pydicom.multival import MultiValue
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, PersonName

from data_prep.reading.dicom_values import tag_of, text

# Type 2 attributes: they must be present, if only empty. Anonymisation may have removed or corrupted them.
REQUIRED_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_UTF_8, _ESCAPE = "ISO_IR 192", b"\x1b"
_ASCII_SUBSTITUTES = str.maketrans(
    {"\u00d7": "x", "\u2265": ">=", "\u2264": "<=", "\u2013": "-", "\u2212": "-", "\u2019": "'"}
)


@dataclass(frozen=True)
class PatientAttributes:
    """Attribute values as the source encodes them, by keyword.

    Text is never transcoded, because the source's `character_set` may be absent or wrong.
    """

    values: dict[str, bytes]
    character_set: str

    @classmethod
    def from_header(cls, header: Dataset) -> PatientAttributes:
        character_set = text(header, "SpecificCharacterSet")
        values = {keyword: _get_valid_bytes(header, keyword, character_set) for keyword in REQUIRED_KEYWORDS}
        if issuer := _get_valid_bytes(header, "IssuerOfPatientID", character_set):
            values["IssuerOfPatientID"] = issuer
        return cls(values, _UTF_8 if all(map(_is_ascii, values.values())) else character_set)

    def copy_to(self, dataset: Dataset) -> None:
        """Set the attributes. Under a character set other than UTF-8, the dataset's other text becomes ASCII."""
        if self.character_set != _UTF_8:
            for element in dataset.iterall():
                if element.VR in CUSTOMIZABLE_CHARSET_VR and isinstance(element.value, str):
                    element.value = _convert_to_ascii(element.value)
        dataset.pop("SpecificCharacterSet", None)
        if self.character_set:
            dataset.SpecificCharacterSet = self.character_set
        for keyword, encoded in self.values.items():
            value = encoded.decode() if _is_ascii(encoded) else encoded
            dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE))


def _get_valid_bytes(header: Dataset, keyword: str, character_set: str) -> bytes:
    """Return an attribute's encoded value. An invalid one becomes empty, except for the id that the PACS files by."""
    encoded = _get_bytes(header, keyword, character_set)
    if keyword == "PatientID" or (not _is_ascii(encoded) and dictionary_VR(keyword) in CUSTOMIZABLE_CHARSET_VR):
        return encoded
    with suppress(ValueError, TypeError):
        if keyword != "PatientSex" or encoded in (b"M", b"F", b"O"):
            DataElement(keyword, dictionary_VR(keyword), encoded.decode("ascii"), validation_mode=config.RAISE)
            return encoded
    return b""


def _get_bytes(header: Dataset, keyword: str, character_set: str) -> bytes:
    """Encode an element again if pydicom has already decoded it."""
    element, encodings = header.get_item(tag_of(keyword)), convert_encodings(character_set.split("\\"))

    def encode_value(value: object) -> bytes:
        if isinstance(value, PersonName):
            return value.encode(encodings)
        return value if isinstance(value, bytes) else encode_string(str(value or ""), encodings)

    value = None if element is None else element.value
    return b"\\".join(map(encode_value, value if isinstance(value, MultiValue) else [value])).rstrip(b"\0 ")


def _is_ascii(encoded: bytes) -> bool:
    return encoded.isascii() and _ESCAPE not in encoded


def _convert_to_ascii(value: str) -> str:
    decomposed = unicodedata.normalize("NFKD", value.translate(_ASCII_SUBSTITUTES))
    return "".join(char for char in decomposed if not unicodedata.combining(char)).encode("ascii", "replace").decode()
