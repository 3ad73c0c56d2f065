"""Lung-nodule detection in chest CT. For research use; not a medical device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from data_prep.errors import InputError
from nodule_cad.clinical.lung_rads import Category, Observation, lung_rads
from nodule_cad.store.results import AlternativeHistory, Candidate, Change, Finding, Outcome, Result, Sighting
from nodule_cad.version import __version__

if TYPE_CHECKING:
    from nodule_cad.api import Detector, detect

__all__ = [
    "AlternativeHistory",
    "Candidate",
    "Category",
    "Change",
    "Detector",
    "Finding",
    "InputError",
    "Observation",
    "Outcome",
    "Result",
    "Sighting",
    "__version__",
    "detect",
    "lung_rads",
]


def __getattr__(name: str) -> Any:
    """Import torch and MONAI only when they are needed."""
    if name in ("Detector", "detect"):
        return getattr(import_module("nodule_cad.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
