"""Telling projections and material maps, which have CT's class but not its values, from CT to search."""

import re

from pydicom import Dataset

from data_prep.reading.dicom_values import text

PROJECTION, MATERIAL_MAP = "a projection or rendering", "a material map"
TAGS = (
    "ImageType",
    "SeriesDescription",
    "DerivationDescription",
    "DerivationCodeSequence",
    "VolumeBasedCalculationTechnique",
    "RescaleType",
)

# The standard's terms and the vendors' own, as whole words.
_WORDS = {
    PROJECTION: (
        "(THIN|THICK|SLAB|AX|COR|SAG)?(MIP|MINIP|MAXIP)S?|(MIN|MAX) IP|(MIN|MAX)(IMUM)? INTENSITY"
        "|VRT|VOLUME RENDER(ING)?|SURFACE RENDER(ING)?|PJN|PROJECTION IMAGE"
    ),
    MATERIAL_MAP: (
        "MAT (SPECIFIC|REMOVED|FRACTIONAL|MODIFIED|VALUE BASED)|EFF ATOMIC NUM|ELECTRON DENSITY|Z ?EFF(ECTIVE)?"
        "|EFFECTIVE Z|IODINE (MAP|DENSITY|OVERLAY|NO WATER|WATER)|WATER IODINE|MATERIAL (MAP|DENSITY)|GSI MD"
        "|VNC|VUE|PBV|SUBTRACTION"
    ),
}
_ONLY_IN_IMAGE_TYPE = {PROJECTION: "MINIMUM|MAXIMUM", MATERIAL_MAP: "IODINE|MATERIAL|PERFUSION"}
_PROJECTION_CODES = {"113048", "113051", "113074", "113075", "113078", "113079"}  # From CID 7203, Image Derivation.
_COMPANIONS = re.compile(r"(\b(WITH|W/|AND|FOR|NO|INCL)|[+&]).*")
_HOUNSFIELD_TYPES = re.compile(
    "|HU|US|UNSPECIFIED|UNKNOWN|NONE|NORMALIZED|CT(NUMBERS?|VALUES?)?|HOUND?S?FIELD(UNITS?)?(HU)?"
)


def derived_kind(header: Dataset) -> str | None:
    """What the image is instead of plain CT, if its header says so."""
    image_type = text(header, "ImageType").upper()
    description = text(header, "SeriesDescription").upper()
    if image_type.startswith("ORIGINAL"):  # "Chest with MIP" names the protocol, not this series.
        description = _COMPANIONS.sub("", description)
    methods = [text(header, keyword) for keyword in ("DerivationDescription", "VolumeBasedCalculationTechnique")]
    for kind, words in _WORDS.items():
        if any(_has(words, value) for value in (image_type, description, *methods)):
            return kind
        if _has(_ONLY_IN_IMAGE_TYPE[kind], image_type):
            return kind
    if any(text(code, "CodeValue") in _PROJECTION_CODES for code in header.get("DerivationCodeSequence") or ()):
        return PROJECTION
    return None if is_hounsfield(text(header, "RescaleType")) else MATERIAL_MAP


def is_hounsfield(rescale_type: str) -> bool:
    return bool(_HOUNSFIELD_TYPES.fullmatch(re.sub(r"[\s._()-]", "", rescale_type.upper())))


def _has(words: str, value: str) -> bool:
    return bool(re.search(rf"\b({words})\b", re.sub("[^A-Z]+", " ", value.upper())))
