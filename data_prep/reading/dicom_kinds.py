"""Telling CT images from everything else, by the start of a file alone."""

from __future__ import annotations

import io
import zlib
from dataclasses import dataclass, field
from typing import IO

from pydicom import Dataset
from pydicom.filereader import read_dataset, read_partial
from pydicom.tag import Tag
from pydicom.uid import UID, CTImageStorage, DeflatedExplicitVRLittleEndian, SecondaryCaptureImageStorage

from data_prep.reading import dicom_derived, identity
from data_prep.reading.dicom_values import numbers, text, whole_number
from data_prep.reading.identity import Identity

SCREEN_CAPTURE = "a screen capture or dose report"
_OTHER_SCANS = {"MR": "MR", "PT": "PET", "NM": "nuclear medicine", "US": "ultrasound", "CR": "X-ray", "DX": "X-ray"}
KEYWORDS = (
    *dicom_derived.TAGS,
    *identity.TAGS,
    *("SOPClassUID", "Modality", "SeriesInstanceUID", "SeriesNumber", "ImageOrientationPatient"),
    *("NumberOfFrames", "Rows", "Columns", "PixelSpacing", "BitsAllocated", "RescaleIntercept"),
)
_TAGS: list[int] = sorted(Tag(keyword) for keyword in KEYWORDS)
_LAST_TAG = int(_TAGS[-1])
_USUAL_BYTES, _MOST_BYTES = 1 << 14, 1 << 22  # Of a header, up to the last of these tags.


@dataclass(frozen=True, slots=True)
class Kind:
    """What a DICOM file is: a CT image, unless it has a reason to be skipped or refused.

    `layout` is its rows, columns, pixel spacing and direction cosines, as far as it states them.
    `captured` marks a picture of the Secondary Capture class that has all that a CT slice has.
    """

    series_uid: str
    series_number: str = ""
    skip: str | None = None
    refuse: str | None = None
    frames: int = 1
    layout: tuple[float, ...] = ()
    captured: bool = False
    identity: Identity = field(default_factory=Identity)


def classify(stream: IO[bytes]) -> Kind | None:
    """None if the file is not DICOM. Raises if its header is damaged. At most a few megabytes are read."""
    start = stream.read(_USUAL_BYTES)
    marked = start[128:132] == b"DICM"
    if not marked and start[:2] not in (b"\x02\x00", b"\x08\x00"):
        return None
    try:
        header, goes_on = _header(start)
    except Exception:  # pydicom raises many types at the end of its input.
        goes_on = False
    if not goes_on:
        header, goes_on = _header(start + stream.read(_MOST_BYTES))
    if not marked and not _sop_class(header) and not text(header, "Modality"):
        return None
    kind = kind_of(header)
    if not (kind.skip or kind.refuse or goes_on):
        raise ValueError("the header is cut short")
    return kind


def _header(start: bytes) -> tuple[Dataset, bool]:
    """The tags that sort a file, and whether anything follows them."""
    reached = []

    def past_the_last(tag: int, *_: object) -> bool:
        reached.append(int(tag))
        return reached[-1] > _LAST_TAG

    if DeflatedExplicitVRLittleEndian.encode() in start[:1024]:  # pydicom would inflate the whole file.
        meta_end = 144 + int.from_bytes(start[140:144], "little")
        body = zlib.decompressobj(-zlib.MAX_WBITS).decompress(start[meta_end:], _MOST_BYTES)
        header = read_dataset(io.BytesIO(body), False, True, stop_when=past_the_last, specific_tags=_TAGS)
    else:
        header = read_partial(io.BytesIO(start), past_the_last, force=True, specific_tags=_TAGS)
    return header, bool(reached) and reached[-1] > _LAST_TAG


def _sop_class(header: Dataset) -> UID:
    """An anonymiser may have spoilt one of the two places that name it."""
    meta = getattr(header, "file_meta", Dataset())
    stated = [UID(text(header, "SOPClassUID")), UID(text(meta, "MediaStorageSOPClassUID"))]
    return next((uid for uid in stated if uid.keyword), stated[0] or stated[1])


def kind_of(header: Dataset) -> Kind:
    sop_class = _sop_class(header)
    series_uid, modality = text(header, "SeriesInstanceUID"), text(header, "Modality").upper()
    image_type = text(header, "ImageType").upper()
    cosines, spacing = numbers(header, "ImageOrientationPatient"), numbers(header, "PixelSpacing")
    captured = sop_class.startswith(SecondaryCaptureImageStorage)
    like_a_slice = modality == "CT" and bool(cosines and spacing) and whole_number(header, "BitsAllocated") != 8
    if "LOCALIZER" in image_type:
        return Kind(series_uid, skip="a scout image")
    if "SCREEN SAVE" in image_type or (captured and not (like_a_slice and "RescaleIntercept" in header)):
        return Kind(series_uid, skip=SCREEN_CAPTURE)
    if modality in _OTHER_SCANS and ("Image" in sop_class.name or not sop_class):
        return Kind(series_uid, refuse=f"it is {_OTHER_SCANS[modality]}, not CT. Give a chest CT.")
    is_ct = sop_class == CTImageStorage or sop_class.startswith(f"{CTImageStorage}.")
    if not (is_ct or like_a_slice or (not sop_class and modality in ("CT", ""))):
        name = sop_class.name if sop_class.keyword else "a private DICOM object"
        return Kind(series_uid, skip=f"not a CT image ({name})")
    if derived := dicom_derived.derived_kind(header):
        return Kind(series_uid, skip=f"{derived}, not CT to search")
    return Kind(
        series_uid,
        series_number=str(whole_number(header, "SeriesNumber") or ""),
        frames=whole_number(header, "NumberOfFrames") or 1,
        layout=(*numbers(header, "Rows"), *numbers(header, "Columns"), *spacing, *cosines),
        captured=captured,
        identity=Identity.of(header),
    )
