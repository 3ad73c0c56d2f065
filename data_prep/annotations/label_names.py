"""Deciding from a label's name whether it marks nodules, a region to ignore, or anatomy."""

import re
from collections.abc import Mapping
from typing import Literal, TypeVar

from data_prep.errors import InputError

Key = TypeVar("Key")
Role = Literal["nodule", "ignore", "anatomy"]

_MIN_LUNG_ML = 100.0  # A smaller segment that is named after a lung or a lobe is a nodule named after its location.
_PATTERNS = {  # The first match applies.
    "ignore": r"\b(ignored?|excluded?|uncertain|non ?nodules?|not a nodule|false positives?)\b",
    "nodule": (
        r"nodul|tumou?r|lesion|cancer|carcinoma|neoplas|metasta|malignan|benign|granuloma|solid|ground ?glass|rundherd"
        r"|\b(mass(es)?|gtv\w?|gg[on]s?|nsclc)\b"
    ),
    "anatomy": (
        r"airway|trachea|bronch|vessel|vascul|arter|vein|aorta|heart|o?esophag|vertebra|spin[ea]|effusion|scribble"
        r"|\b(background|body|ribs?|bones?|liver|skin)\b"
    ),
    "whole lung": r"^(left |right |both )?lungs?( left| right)?$",
    "lung": r"lung|lobe|\b(r[uml]l|l[ul]l)\b",
    "unspecific": r"^((segment(ation)?|label|class|roi|mask|region|object|target|foreground|tissue|unknown|n) ?)*$",
}


def assign_roles(names: Mapping[Key, str], volumes_ml: Mapping[Key, float]) -> dict[Key, Role]:
    """Assign a role to each label that has voxels. A label marks nodules unless its name says otherwise.

    Args:
        names: The names of the file's or the dataset's labels, also of those without voxels in this file.
        volumes_ml: The volume of each label that has voxels.

    Raises:
        InputError: If other labels are named as nodules, and the name of one with voxels is not recognised,
            or if all labels are anatomy.
    """
    categories = {key: _categorize_name(name) for key, name in names.items()}
    has_named_nodules = "nodule" in categories.values()
    has_other_labels = any(categories.get(key) in (None, "nodule", "unspecific") for key in {*names, *volumes_ml})
    roles: dict[Key, Role] = {}
    for key, volume_ml in volumes_ml.items():
        category = categories.get(key, "unspecific")
        if category is None and has_named_nodules:
            raise InputError(
                f"its label {names[key]!r} is not recognised as a nodule or as anatomy. "
                "Add 'nodule' to the name, or remove the label."
            )
        is_large_lung = category in ("whole lung", "lung") and volume_ml >= _MIN_LUNG_ML and has_other_labels
        if category == "anatomy" or is_large_lung or (category == "whole lung" and has_named_nodules):
            roles[key] = "anatomy"
        else:
            roles[key] = "ignore" if category == "ignore" else "nodule"
    if set(roles.values()) == {"anatomy"} and not has_other_labels:
        raise InputError(f"all its labels are anatomy, such as {names[next(iter(roles))]!r}. Give labels of nodules.")
    return roles


def _categorize_name(name: str) -> str | None:
    words = re.sub(r"[\W\d_]+", " ", name.casefold()).strip()
    return next((category for category, pattern in _PATTERNS.items() if re.search(pattern, words)), None)
