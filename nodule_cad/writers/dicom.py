"""A DICOM segmentation and a TID 1500 report, through highdicom."""

from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from data_prep.files import atomic
from nodule_cad.clinical.examined import Examined
from nodule_cad.store.results import NOTICE, Finding, Result
from nodule_cad.version import __version__
from nodule_cad.writers.dicom_findings import COMMENT, NODULE, axes_group, category_item, finding_group, format_summary
from nodule_cad.writers.dicom_identity import SERIES_NUMBERS, Uids, add_predecessors, find_predecessors, tracking_uid
from nodule_cad.writers.dicom_patient import PatientAttributes
from nodule_cad.writers.dicom_sources import SourceImages

_NAME = "nodule-cad"
_AMBER = [51000, 37500, 52000]  # As in the report, in DICOM's CIELab.
_ABNORMAL = Code("49755003", "SCT", "Morphologically abnormal structure")


def write_dicom(examined: Examined, folder: Path, replaces: Path) -> None:
    """Write `seg.dcm` and `sr.dcm` into `folder`. `replaces` is the scan's directory, with its earlier result."""
    if examined.scan.dicom is None:
        return
    sources = SourceImages(examined.scan, examined.scan.dicom)
    patient, predecessors = (
        PatientAttributes.from_header(sources.origin.headers[0]),
        find_predecessors(sources, replaces),
    )
    uids = Uids.from_content(examined, sources, patient, predecessors)
    segmentation = _segmentation(examined, sources, uids)
    for name, dataset in (("seg.dcm", segmentation), ("sr.dcm", _report(examined.result, sources, segmentation, uids))):
        add_predecessors(dataset, predecessors)
        patient.copy_to(dataset)
        with atomic(folder / name) as temporary:
            dataset.save_as(temporary)


def _identity(number: int, description: str, result: Result, uids: Uids) -> dict:
    state = "reviewed" if result.reviewed else "not reviewed"
    return {
        "series_instance_uid": uids.make("series", number),
        "sop_instance_uid": uids.make("instance", number),
        "series_number": number,
        "instance_number": 1,
        "manufacturer": _NAME,
        "series_description": f"{description} (research use, {state})",
    }


def _segmentation(examined: Examined, sources: SourceImages, uids: Uids) -> Dataset:
    """A segmentation needs a segment, so a scan without findings gets an empty one."""
    result, mask, spacing_kji_mm = examined.result, examined.nodule_mask(), examined.scan.volume.grid.spacing_kji_mm
    planes = np.flatnonzero(mask.any(axis=(1, 2))).tolist() or [0, 1]
    algorithm = hd.AlgorithmIdentificationSequence(_NAME, Code("123110", "DCM", "Artificial Intelligence"), __version__)
    labels = [(f"Nodule {one.number}", tracking_uid(one), _made_by(one)) for one in result.findings]
    empty_label = "Prior nodule not compared" if result.not_compared else "No nodule found"
    no_segment = (empty_label, uids.make("no nodule"), "AUTOMATIC")
    segments = [
        hd.seg.SegmentDescription(
            number, label, _ABNORMAL, NODULE, made_by, algorithm, tracking_uid=uid, tracking_id=label
        )
        for number, (label, uid, made_by) in enumerate(labels or [no_segment], start=1)
    ]
    for segment in segments:
        segment.RecommendedDisplayCIELabValue = _AMBER
    segmentation = hd.seg.Segmentation(
        source_images=sources.stand_ins(planes),
        pixel_array=mask[planes],
        segmentation_type="BINARY",
        segment_descriptions=segments,
        pixel_measures=hd.PixelMeasuresSequence(spacing_kji_mm[1:].round(8).tolist(), sources.step_mm, sources.step_mm),
        omit_empty_frames=bool(result.findings),
        manufacturer_model_name=_NAME,
        software_versions=__version__,
        device_serial_number="0",
        content_label="NODULES",
        content_description="Limited scan: see the report" if result.warnings else "Lung nodules",
        **_identity(SERIES_NUMBERS["SEG"], "Lung nodules", result, uids),
    )
    sources.point_at_true_images(segmentation)
    return segmentation


def _made_by(finding: Finding) -> str:
    return "SEMIAUTOMATIC" if finding.review == "added" or "size_mm" in (finding.machine or {}) else "AUTOMATIC"


def _report(result: Result, sources: SourceImages, segmentation: Dataset, uids: Uids) -> Dataset:
    tracked = [(finding, tracking_uid(finding)) for finding in result.findings]
    groups = [finding_group(finding, uid, segmentation) for finding, uid in tracked]
    axes = [axes_group(finding, uid, sources) for finding, uid in tracked]
    device = hd.sr.DeviceObserverIdentifyingAttributes(uid=generate_uid(entropy_srcs=[_NAME]), name=_NAME)
    stand_in = hd.sr.MeasurementsAndQualitativeEvaluations(hd.sr.TrackingIdentifier(identifier="none"))
    report = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(hd.sr.CodedConcept("121007", "DCM", "Device"), device)
        ),
        procedure_reported=Code("24627-2", "LN", "CT Chest"),
        imaging_measurements=[*groups, *axes] or [stand_in],
        title=Code("126000", "DCM", "Imaging Measurement Report"),
    )
    content = report[0].ContentSequence
    if not groups:  # highdicom insists on a measurement, but TID 1500 may hold evaluations alone.
        del content[-1]
    summary = hd.sr.ContainerContentItem(
        Code("C0034375", "UMLS", "Qualitative Evaluations"), relationship_type="CONTAINS"
    )
    comments = [hd.sr.TextContentItem(COMMENT, line, "CONTAINS") for line in (*format_summary(result), NOTICE)]
    summary.ContentSequence = hd.sr.ContentSequence([*category_item(str(result.lung_rads)), *comments])
    content.append(summary)
    evidence = [*sources.stand_ins([0]), *sources.as_evidence(), segmentation]
    identity = _identity(SERIES_NUMBERS["SR"], "Lung nodule report", result, uids)
    # OHIF shows regions on images only from the class without 3D.
    document = (hd.sr.ComprehensiveSR if sources.is_axial else hd.sr.Comprehensive3DSR)(
        evidence, report[0], is_complete=True, is_final=result.reviewed, record_evidence=False, **identity
    )
    document.CurrentRequestedProcedureEvidenceSequence = [_evidence(sources, segmentation)]
    return document


def _evidence(sources: SourceImages, segmentation: Dataset) -> Dataset:
    """Every source image, and the segmentation."""
    study, images, results, reference = Dataset(), Dataset(), Dataset(), Dataset()
    reference.ReferencedSOPClassUID = segmentation.SOPClassUID
    reference.ReferencedSOPInstanceUID = segmentation.SOPInstanceUID
    results.SeriesInstanceUID, results.ReferencedSOPSequence = segmentation.SeriesInstanceUID, [reference]
    images.SeriesInstanceUID, images.ReferencedSOPSequence = sources.series_uid, sources.references()
    study.StudyInstanceUID, study.ReferencedSeriesSequence = segmentation.StudyInstanceUID, [images, results]
    return study
