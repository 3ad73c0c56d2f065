"""The UIDs of a SEG and an SR, and their predecessors. Equal content has equal UIDs in any output directory."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import highdicom as hd
import pydicom
from pydicom import Dataset
from pydicom.errors import InvalidDicomError
from pydicom.uid import generate_uid

from data_prep.reading.sources import short_hash
from nodule_cad.clinical.examined import Examined
from nodule_cad.store.register import Register
from nodule_cad.store.results import Finding
from nodule_cad.writers.dicom_findings import format_summary
from nodule_cad.writers.dicom_patient import PatientAttributes
from nodule_cad.writers.dicom_sources import SourceImages

SERIES_NUMBERS = {"SEG": 9001, "SR": 9002}
_SOURCE_SEGMENTATION = hd.sr.CodedConcept("128228", "DCM", "Source segmentation")
_SENT_DOCUMENTS = "sent_documents"


class Reference(NamedTuple):
    """An earlier SEG or SR. A SEG's references to its predecessors have no `study_uid` or `series_uid`."""

    sop_class_uid: str
    instance_uid: str
    study_uid: str = ""
    series_uid: str = ""


# By modality: one list for each earlier document, with that document first and then its own predecessors.
Predecessors = dict[str, list[list[Reference]]]


@dataclass(frozen=True)
class Uids:
    """`content` serializes what the two objects state, their patient and their source images."""

    content: str

    @classmethod
    def from_content(
        cls, examined: Examined, sources: SourceImages, patient: PatientAttributes, predecessors: Predecessors
    ) -> Uids:
        """Content that returns after it was replaced gets new UIDs, or a PACS would go on showing it as replaced."""
        result = examined.result
        findings = [
            asdict(replace(finding, mark=None, history=(), probability=round(finding.probability, 3)))
            for finding in result.findings
        ]
        statements = [findings, format_summary(result), result.lung_rads, result.revision, result.software]
        instance_uids = sorted(item.ReferencedSOPInstanceUID for item in sources.references())
        images = [sources.study_uid, sources.series_uid, sources.frame_of_reference_uid, instance_uids]
        content = json.dumps([statements, images, examined.scan.checksum, repr(patient)])
        replaced_uids = {reference.instance_uid for chain in predecessors["SR"] for reference in chain[1:]}
        versions = (cls(f"{content}{version}") for version in count())
        return next(uids for uids in versions if uids.make("instance", SERIES_NUMBERS["SR"]) not in replaced_uids)

    def make(self, *purpose: object) -> str:
        return generate_uid(entropy_srcs=[self.content, repr(purpose)])


def tracking_uid(finding: Finding) -> str:
    return generate_uid(entropy_srcs=["nodule-cad track", finding.track])


def record_sent_document(document: Dataset, output_directory: Path) -> None:
    """Record the latest SEG or SR of a study, so that the result of a replacement series can name it."""
    register, name = Register(output_directory), short_hash(str(document.StudyInstanceUID))
    chains = register.kept(_SENT_DOCUMENTS, name) | {document.Modality: _get_chain(document)}
    register.keep(_SENT_DOCUMENTS, name, chains)


def find_predecessors(sources: SourceImages, scan_directory: Path) -> Predecessors:
    """Return the documents in `scan_directory` that are of the same study or series, and those sent for the study."""
    predecessors: Predecessors = {modality: [] for modality in SERIES_NUMBERS}
    sent_chains = Register(scan_directory.parent).kept(_SENT_DOCUMENTS, short_hash(sources.study_uid))
    for modality, chains in predecessors.items():
        with suppress(OSError, InvalidDicomError, AttributeError):
            document = pydicom.dcmread(scan_directory / f"{modality.lower()}.dcm", stop_before_pixels=True)
            evidence = document.CurrentRequestedProcedureEvidenceSequence[0] if modality == "SR" else document
            source_series_uid = evidence.ReferencedSeriesSequence[0].SeriesInstanceUID
            if document.StudyInstanceUID == sources.study_uid or source_series_uid == sources.series_uid:
                chains.append(_get_chain(document))
        if modality in sent_chains:
            chains.append([Reference(*row) for row in sent_chains[modality]])
    return predecessors


def add_predecessors(document: Dataset, predecessors: Predecessors) -> None:
    """Name every earlier document, latest first, because any of them may be in a PACS."""
    references = {reference.instance_uid: reference for chain in predecessors[document.Modality] for reference in chain}
    references.pop(document.SOPInstanceUID, None)
    if references and document.Modality == "SR":
        document.PredecessorDocumentsSequence = list(map(_create_predecessor_item, references.values()))
    elif references:
        document.SourceInstanceSequence = list(map(_create_source_item, references.values()))


def _get_chain(document: Dataset) -> list[Reference]:
    """Return references to `document` and to its predecessors."""
    uids = (document.SOPClassUID, document.SOPInstanceUID, document.StudyInstanceUID, document.SeriesInstanceUID)
    chain = [Reference(*uids)]
    for item in document.get("SourceInstanceSequence", ()):
        chain.append(Reference(item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID))
    for study in document.get("PredecessorDocumentsSequence", ()):
        series = study.ReferencedSeriesSequence[0]
        item = series.ReferencedSOPSequence[0]
        instance_uids = (item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID)
        chain.append(Reference(*instance_uids, study.StudyInstanceUID, series.SeriesInstanceUID))
    return chain


def _create_instance_item(reference: Reference) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = reference.sop_class_uid, reference.instance_uid
    return item


def _create_source_item(reference: Reference) -> Dataset:
    item = _create_instance_item(reference)
    item.PurposeOfReferenceCodeSequence = [_SOURCE_SEGMENTATION]
    return item


def _create_predecessor_item(reference: Reference) -> Dataset:
    study, series = Dataset(), Dataset()
    series.SeriesInstanceUID, series.ReferencedSOPSequence = reference.series_uid, [_create_instance_item(reference)]
    study.StudyInstanceUID, study.ReferencedSeriesSequence = reference.study_uid, [series]
    return study
