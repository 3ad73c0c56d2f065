"""The templates that the report, the index and the review page share."""

import re
from pathlib import Path, PurePath

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from data_prep.reading.dicom_values import is_uid
from nodule_cad.clinical import advice, wording
from nodule_cad.store.results import NOTICE

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(notice=NOTICE, wording=wording, advice=advice)
_SAYS_NOTHING = re.compile(r"(dicom|dcm|ct|images?|scans?|series|(se|s)?\d{1,3})?", re.IGNORECASE)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def scan_name(source: str, patient: str | None, date: str | None) -> str:
    """Its file or folder, with the one above if that alone says little. A UID gives way to the patient and the date."""
    path = PurePath(source)
    if not path.name or (is_uid(path.name) and len(path.name) > 16):
        return ", ".join(filter(None, (patient, date))) or source
    return str(PurePath(path.parent.name, path.name)) if _SAYS_NOTHING.fullmatch(path.name) else path.name
