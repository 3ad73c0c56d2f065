"""One finding as measurement groups of a TID 1500 report."""

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from nodule_cad.clinical.wording import place, sentence
from nodule_cad.store.results import Finding, Result, Segment
from nodule_cad.writers.dicom_sources import SourceImages

NODULE, COMMENT = Code("27925004", "SCT", "Nodule"), Code("121106", "DCM", "Comment")
_LUNG = Code("39607008", "SCT", "Lung")
_UPPER, _LOWER = Code("45653009", "SCT", "Upper lobe of lung"), Code("90572001", "SCT", "Lower lobe of lung")
_MIDDLE = Code("72481006", "SCT", "Middle lobe of right lung")
_LOBES = {"RUL": _UPPER, "RML": _MIDDLE, "RLL": _LOWER, "LUL": _UPPER, "LLL": _LOWER}
_SIDES = {"right": Code("24028007", "SCT", "Right"), "left": Code("7771000", "SCT", "Left")}
_TEXTURE = Code("112010", "DCM", "Texture Descriptor")
_TEXTURES = {
    "solid": Code("RID50151", "RADLEX", "solid pulmonary nodule"),
    "part-solid": Code("RID50152", "RADLEX", "part-solid pulmonary nodule"),
    "ground-glass": Code("RID50153", "RADLEX", "non-solid pulmonary nodule"),
}
_MARGINS, _SPICULATED = Code("111037", "DCM", "Margins"), Code("112136", "DCM", "Spiculated")
_ASSESSMENT = Code("RID50134", "RADLEX", "Lung-RADS assessment")
_CATEGORIES = {"0": "RID50135", "1": "RID50136", "2": "RID50137", "3": "RID50138", "4A": "RID50139", "4B": "RID50140"}
_MM, _PERCENT = Code("mm", "UCUM", "millimeter"), Code("%", "UCUM", "percent")
_MEASURES = {
    "volume_mm3": (Code("118565006", "SCT", "Volume"), Code("mm3", "UCUM", "cubic millimeter")),
    "diameter_mm": (Code("81827009", "SCT", "Diameter"), _MM),
    "long_axis_mm": (Code("103339001", "SCT", "Long axis"), _MM),
    "short_axis_mm": (Code("103340004", "SCT", "Short axis"), _MM),
    "mean_hu": (Code("112031", "DCM", "Attenuation Coefficient"), Code("[hnsf'U]", "UCUM", "Hounsfield unit")),
}
_IMAGE_VIEW = Code("111031", "DCM", "Image View")
_PLANES = {"coronal": Code("81654009", "SCT", "Coronal"), "sagittal": Code("30730003", "SCT", "Sagittal")}
_AXIS_FIELDS = ("long_axis_mm", "short_axis_mm")
_CERTAINTY, _RISK = Code("111012", "DCM", "Certainty of Finding"), Code("111047", "DCM", "Probability of cancer")
_LEAST, _MOST = Code("255605001", "SCT", "Minimum"), Code("56851009", "SCT", "Maximum")


def category_item(name: str) -> hd.sr.QualitativeEvaluation:
    return hd.sr.QualitativeEvaluation(_ASSESSMENT, Code(_CATEGORIES[name], "RADLEX", f"Lung-RADS {name}"))


def format_summary(result: Result) -> list[str]:
    """Return the exam's comments, with the category of each prior nodule that keeps the exam open."""
    open_nodules = [
        f"Prior nodule not compared: {finding.size_mm:.1f} mm in {place(finding)}, last rated Lung-RADS "
        f"{finding.lung_rads}. {finding.advice}"
        for finding in result.not_compared
    ]
    return [*result.summary(), *open_nodules]


def finding_group(
    finding: Finding, tracking_uid: str, segmentation: Dataset
) -> hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    evaluations = [hd.sr.QualitativeEvaluation(_TEXTURE, _TEXTURES[finding.texture]), category_item(finding.lung_rads)]
    if finding.spiculated:
        evaluations.append(hd.sr.QualitativeEvaluation(_MARGINS, _SPICULATED))
    series = hd.sr.SourceSeriesForSegmentation(segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID)
    group = hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(tracking_uid, f"Nodule {finding.number}"),
        referenced_segment=hd.sr.ReferencedSegment(
            segmentation.SOPClassUID, segmentation.SOPInstanceUID, finding.number, source_series=series
        ),
        finding_type=NODULE,
        finding_sites=[_site(finding)],
        measurements=_measurements(finding),
        qualitative_evaluations=evaluations,
    )
    advice = f"Next, for {finding.advice_rule}: {finding.advice}"
    text = " ".join(filter(None, (sentence(finding, rated=True), finding.brock_note, advice, *finding.suggestions)))
    group[0].ContentSequence.append(hd.sr.TextContentItem(COMMENT, text, "CONTAINS"))
    return group


def axes_group(
    finding: Finding, tracking_uid: str, sources: SourceImages
) -> hd.sr.MeasurementsAndQualitativeEvaluations:
    """Repeat the axes with coordinates, which the template of a segment's group does not allow.

    Coronal or sagittal axes cannot be drawn on an axial image, so only the finding's centre is marked there.
    """
    measurements, can_draw_axes = [], finding.measurement_plane == "axial" or not sources.is_axial
    for field, ends in {"long_axis_mm": finding.long_axis_lps_mm, "short_axis_mm": finding.short_axis_lps_mm}.items():
        lines = [_drawn("POLYLINE", np.array(ends), sources)] if ends and can_draw_axes else None
        measurements.append(_create_measurement(finding, field, lines))
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(tracking_uid, f"Nodule {finding.number}"),
        finding_type=NODULE,
        finding_sites=[_site(finding)],
        measurements=measurements,
    )
    if not can_draw_axes:
        center = _drawn("POINT", np.array([finding.center_lps_mm]), sources)
        center.RelationshipType = "CONTAINS"
        group[0].ContentSequence.append(center)
    elif finding.long_axis_lps_mm and finding.short_axis_lps_mm:
        group[0].ContentSequence.append(_ellipse(finding.long_axis_lps_mm, finding.short_axis_lps_mm, sources))
    return group


def _ellipse(long_axis: Segment, short_axis: Segment, sources: SourceImages) -> Dataset:
    """OHIF joins a finding's two groups, and opens the report only if they hold a region of their own."""
    centered = np.array(short_axis) - np.mean(short_axis, axis=0) + np.mean(long_axis, axis=0)
    region = _drawn("ELLIPSE", np.concatenate([long_axis, centered]), sources)
    region.RelationshipType = "CONTAINS"
    return region


def _site(finding: Finding) -> hd.sr.FindingSite:
    return hd.sr.FindingSite(_LOBES.get(finding.lobe or "", _LUNG), _SIDES.get(finding.side or ""))


def _create_measurement(finding: Finding, field: str, coordinates: list | None = None) -> hd.sr.Measurement:
    """An axis that was not measured in the axial plane has its plane as a concept modifier."""
    name, unit = _MEASURES[field]
    measurement = hd.sr.Measurement(name, getattr(finding, field), unit, referenced_coordinates=coordinates)
    if field in _AXIS_FIELDS and finding.measurement_plane in _PLANES:
        plane = hd.sr.CodeContentItem(_IMAGE_VIEW, _PLANES[finding.measurement_plane], "HAS CONCEPT MOD")
        measurement[0].ContentSequence = [plane, *measurement[0].get("ContentSequence", ())]
    return measurement


def _measurements(finding: Finding) -> list[hd.sr.Measurement]:
    measurements = [_create_measurement(finding, field) for field in _MEASURES]
    measurements.append(hd.sr.Measurement(_CERTAINTY, round(100 * finding.probability, 1), _PERCENT))
    for risk, end in ((finding.brock_low, _LEAST), (finding.brock_high, _MOST)):
        if risk is not None:
            measurements.append(hd.sr.Measurement(_RISK, round(100 * risk, 3), _PERCENT, derivation=end))
    return measurements


def _drawn(
    shape: str, points: np.ndarray, sources: SourceImages
) -> hd.sr.CoordinatesForMeasurement | hd.sr.CoordinatesForMeasurement3D:
    """Return coordinates on the nearest axial image or, for a non-axial series, in the frame of reference."""
    if not sources.is_axial:
        return hd.sr.CoordinatesForMeasurement3D(shape, points, sources.frame_of_reference_uid)
    image = sources.image_at(points)
    source = hd.sr.SourceImageForRegion(image.sop_class, image.instance, image.frame_numbers)
    return hd.sr.CoordinatesForMeasurement(shape, image.columns_and_rows, source)
