"""Column names of user-supplied tables: normalization, synonyms, and the columns of our own output tables."""

import re
from collections.abc import Collection, Sequence


def normalize_name(name: str) -> str:
    """Remove case, spaces and punctuation, so that `Size (mm)` equals `size_mm`."""
    return re.sub(r"[\W_]", "", name).lower()


def _normalize_names(names: str) -> frozenset[str]:
    return frozenset(map(normalize_name, names.split()))


_PATIENT = "patient patient_id pat_id pid subject subject_id participant participant_id"
_DIAMETER = "diameter diam diam_mm nodule_diameter nodule_diameter_mm mean_diameter mean_diameter_mm"
_SIZE = "size nodule_size nodule_size_mm"
_AXIS = "{0}_mm coord_{0}_mm {0}_coord center_{0} centre_{0} center_{0}_mm world_{0} {0}_world lps_{0} {0}_lps"
_UNITS = "diameter_cm size_cm radius radius_mm diameter_px size_px diameter_voxels size_voxels"

# A synonym has one meaning, so it must agree with any other column of that meaning.
_SYNONYMS = {
    "seriesuid": "series_instance_uid series_id scan_id scan_uid",
    "patient": _PATIENT,
    "patient_id": _PATIENT,
    "size_mm": f"{_SIZE} {_DIAMETER} new_size new_size_mm",
    "diameter_mm": _DIAMETER,
    "solid_mm": "solid_size solid_size_mm solid_part solid_part_mm solid_component solid_component_mm solid_diameter",
    "texture": "nodule_texture nodule_type consistency",
    "lobe": "lung_lobe",
    "date": "study_date scan_date exam_date ct_date",
    "age": "age_years patient_age age_at_scan",
    "sex": "gender patient_sex",
    "family_history": "family_hx fam_history family_history_lung_cancer family_history_of_lung_cancer",
    "emphysema": "has_emphysema",
    "split": "partition",
    "name": "crop_name",
    **{f"coord{axis}": _AXIS.format(axis) for axis in "XYZ"},
}
# A fallback has other meanings too, so it is read only if the table has neither the name nor a synonym.
_FALLBACKS = {
    "seriesuid": "series scan uid image image_id file filename",
    "size_mm": "diameter_mm",
    "diameter_mm": f"size_mm {_SIZE}",
    "solid_mm": "solid",
    "probability": "prob p score confidence",
    "action": "decision verdict correction",
    "date": "series_date acquisition_date visit_date",
    "split": "set",
    **{f"coord{axis}": f"{axis} pos_{axis} position_{axis}" for axis in "XYZ"},
}
# These names suggest the column, but with another unit or definition.
_AMBIGUOUS = {"size_mm": f"{_UNITS} long_axis long_axis_mm", "diameter_mm": _UNITS, "solid_mm": "solid_cm"}

OUTPUT_COLUMNS = _normalize_names(
    "seriesuid source status message findings lung_rads seconds recommendation suggestions guideline "
    "recommendation_rule patient date primary reviewed coordX coordY coordZ probability diameter_mm volume_mm3 "
    "long_axis_mm short_axis_mm texture side number slice_number size_mm solid_mm mean_hu calcified change "
    "doubling_days lobe spiculated brock_low brock_high brock_note other_lobe fissure_distance_mm pleura_distance_mm "
    "advice advice_rule track review measurement_plane solid_measurement_plane"
)
_OUTPUT_SIGNATURES = tuple(map(_normalize_names, ("probability diameter_mm", "lung_rads diameter_mm", "source status")))


def find_output_columns(header: Sequence[str]) -> set[int]:
    """Return the indices of our own columns, if `header` is that of a table that nodule-cad wrote."""
    keys = list(map(normalize_name, header))
    if not any(signature.issubset(keys) for signature in _OUTPUT_SIGNATURES):
        return set()
    return {index for index, key in enumerate(keys) if key in OUTPUT_COLUMNS}


def find_columns(header: Sequence[str], name: str, *, use_fallbacks: bool = True) -> list[int]:
    """Return the indices of the columns of `header` that hold `name`. Our own columns are never fallbacks."""
    indices = _find_indices(header, {normalize_name(name), *_normalize_names(_SYNONYMS.get(name, ""))})
    return _find_user_columns(header, _FALLBACKS.get(name, "")) if use_fallbacks and not indices else indices


def find_ambiguous_columns(header: Sequence[str], name: str) -> list[int]:
    """Return the indices of the columns that resemble `name` but cannot be read as it."""
    return _find_user_columns(header, _AMBIGUOUS.get(name, ""))


def _find_user_columns(header: Sequence[str], names: str) -> list[int]:
    return sorted(set(_find_indices(header, _normalize_names(names))) - find_output_columns(header))


def _find_indices(header: Sequence[str], keys: Collection[str]) -> list[int]:
    return [index for index, cell in enumerate(header) if normalize_name(cell) in keys]
