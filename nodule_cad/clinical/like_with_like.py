"""The change of a nodule between two scans, from measurements that were made by the same method."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from data_prep.reading.scan import Scan
from nodule_cad.clinical.density import assess_presence, compare_density, measure_by_density
from nodule_cad.clinical.lung_rads import grew
from nodule_cad.clinical.partial_volume import SliceGeometry
from nodule_cad.store.results import Finding

_UNCHANGED_FRACTION = 0.9  # From this `retained_fraction`, a smaller size is a segmentation error.


class Measurement(NamedTuple):
    """A finding, and its scan if that could be read."""

    finding: Finding
    scan: Scan | None


def compute_size_change(earlier: Measurement, later: Measurement) -> float | None:
    """Return the like-with-like change of `size_mm`, or None where the reported sizes are the best comparison."""
    before, after = earlier.finding, later.finding
    if _is_edited(before, "size_mm") and _is_edited(after, "size_mm"):
        return None
    is_shrinking = grew(before.size_mm, after.size_mm) and not _is_edited(after, "size_mm")
    change_mm = _compute_machine_size_change(before, after)
    if later.scan and is_blurred_calcification(earlier, later):
        plane = SliceGeometry.from_scan(later.scan).plane
        before_mm, after_mm = ((item.plane_sizes_mm or {}).get(plane, item.size_mm) for item in (before, after))
        change_mm = round(after_mm - before_mm, 1)
    elif earlier.scan and later.scan:
        is_segmentation_error = (
            is_shrinking
            and assess_presence(before, earlier.scan, later.scan, after.center_lps_mm).retained_fraction
            >= _UNCHANGED_FRACTION
        )
        if is_segmentation_error:
            change_mm = max(change_mm, 0.0)
        if is_segmentation_error or before.segmentation_method != after.segmentation_method:
            region = replace(after, diameter_mm=max(before.diameter_mm, after.diameter_mm))
            first_mm, last_mm = measure_by_density(earlier.scan, before), measure_by_density(later.scan, region)
            if first_mm and last_mm:  # An attached vessel can add to either, so they may only add growth.
                change_mm = max(change_mm, round(last_mm - first_mm, 1))
    return None if change_mm == round(after.size_mm - before.size_mm, 1) else change_mm


def is_blurred_calcification(earlier: Measurement, later: Measurement) -> bool:
    """Return whether `later` is the calcified `earlier` nodule on thick slices, with no change in density or tissue.

    Thick slices dilute calcium and stretch it further than soft tissue, so only its in-plane size is comparable.
    """
    before, after = earlier.finding, later.finding
    if not (before.calcified and earlier.scan and later.scan and SliceGeometry.from_scan(later.scan).excess_mm):
        return False
    if _is_edited(after, "size_mm") or _is_edited(after, "texture"):
        return False
    return (
        compare_density(after, later.scan, before, earlier.scan) == "same"
        and assess_presence(after, later.scan, earlier.scan, before.center_lps_mm).retained_fraction
        >= _UNCHANGED_FRACTION
    )


def compute_solid_change(before: Finding, after: Finding) -> float | None:
    """Return the like-with-like change of a part-solid nodule's `solid_mm`, or None as for `compute_size_change`."""
    is_edited = [_is_edited(finding, "solid_mm") for finding in (before, after)]
    machine_before, machine_after = get_machine_values(before), get_machine_values(after)
    if all(is_edited) or after.texture != "part-solid" or "solid" in (machine_before.texture, machine_after.texture):
        return None
    change_mm = round(machine_after.solid_mm - machine_before.solid_mm, 1)
    if before.solid_measurement_plane != after.solid_measurement_plane:
        change_mm = max(change_mm, 0.0)
    return None if change_mm == round(after.solid_mm - before.solid_mm, 1) else change_mm


def get_machine_values(finding: Finding) -> Finding:
    """Return `finding` with the values that a reader replaced."""
    machine = replace(finding, **finding.machine or {})
    solid_mm = {"solid": machine.size_mm, "part-solid": machine.solid_mm, "ground-glass": 0.0}[machine.texture]
    return replace(machine, solid_mm=solid_mm)


def _compute_machine_size_change(before: Finding, after: Finding) -> float:
    """Return the larger change within the two measurement planes. A plane that one scan lacks counts as reported."""
    before, after = get_machine_values(before), get_machine_values(after)
    sizes_before, sizes_after = (
        {**(finding.plane_sizes_mm or {}), finding.measurement_plane: finding.size_mm} for finding in (before, after)
    )
    changes_mm = (
        sizes_after.get(plane, after.size_mm) - sizes_before.get(plane, before.size_mm)
        for plane in (before.measurement_plane, after.measurement_plane)
    )
    return round(max(changes_mm), 1)


def _is_edited(finding: Finding, field_name: str) -> bool:
    return field_name in (finding.machine or {})
