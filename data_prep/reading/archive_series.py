"""The CT series of a study in a PACS. Their images are retrieved when they are read, and only into memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from scipy import ndimage

from data_prep.errors import InputError, MissingImagesError, Unavailable
from data_prep.files import safe_name
from data_prep.reading import dicom_kinds
from data_prep.reading.archive import Archive, Attributes, Study, get_json_key, value
from data_prep.reading.containers import File
from data_prep.reading.dicom_files import restate_pixel_tags
from data_prep.reading.dicom_frames import Frame, frames_of
from data_prep.reading.dicom_groups import Group, Item, group_files
from data_prep.reading.dicom_series import survey_series
from data_prep.reading.dicom_values import text
from data_prep.reading.discovery import Skipped
from data_prep.reading.identity import Identity, stated_patient_id
from data_prep.reading.sources import Source, short_hash

PATH_ROOT = "archive"  # The path of a series is PATH_ROOT/study/series.
DELETED_MESSAGE = "the series was deleted from the PACS. Restore it there, and run 'nodule-cad pacs' again."
PATIENT_KEYWORDS = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex")
STUDY_KEYWORDS = ("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName")

_MIN_SLICE_COUNT = 10
_GEOMETRY_KEYWORDS = (
    *("ImagePositionPatient", "SliceThickness", "InstanceNumber", "AcquisitionNumber", "SamplesPerPixel"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
)
_HEADER_KEYS = set(map(get_json_key, (*dicom_kinds.KEYWORDS, *_GEOMETRY_KEYWORDS, "SOPInstanceUID")))
_DIGEST_KEYWORDS = (*PATIENT_KEYWORDS, *STUDY_KEYWORDS, "SeriesDate", "AcquisitionDate", "FrameOfReferenceUID")
_SAMPLE_COUNT = 16
_LUNG_RANGE_HU, _MAX_AIR_HU, _MIN_LUNG_AREA_MM2 = (-960, -400), -900, 1000


@dataclass(frozen=True, kw_only=True)
class ArchiveSeries(Source):
    """A series in a PACS, as it was when it was listed.

    Attributes:
        count: Its number of instances.
        digest: See `compute_series_digest`. Empty in an index that version 0.1 wrote, as are the next two.
        instances_hash: A hash of its SOPInstanceUIDs.
        study_hash: See `hash_study_identity`.
    """

    archive: Archive = field(repr=False)
    study: str
    series: str
    count: int
    digest: str = ""
    instances_hash: str = ""
    study_hash: str = ""

    @property
    def is_dicom(self) -> bool:
        return True

    def datasets(self, *, pixels: bool) -> list[tuple[File, Dataset]]:
        """Raise `MissingImagesError` for a deleted series, and `Unavailable` for a modified or unreachable one."""
        study = self._find_study()
        if pixels:
            datasets = self.archive.retrieve_series(self.study, self.series, self.count)
        else:
            datasets = _decode_headers(self.archive.retrieve_series_metadata(self.study, self.series, self.count))
        instances_hash = _hash_instance_uids(text(dataset, "SOPInstanceUID") for dataset in datasets)
        is_modified = self.instances_hash not in ("", instances_hash) or len(datasets) != self.count
        if is_modified or self.study_hash not in ("", hash_study_identity(study)):
            raise Unavailable("the series was modified in the PACS after it was listed. Run 'nodule-cad pacs' again.")
        datasets_by_file = _prepare_datasets(self.path, datasets, study)
        files = _select_main_group(datasets_by_file).files
        return [(file, restate_pixel_tags(datasets_by_file[file])) for file in files]

    def fingerprint(self) -> str:
        return short_hash(sorted(self.address().items()), self.identity.day)

    def content_hash(self) -> None:
        return None

    def address(self) -> dict[str, Any]:
        names = ("study", "series", "count", "digest", "instances_hash", "study_hash")
        return {"archive": self.archive.url, **{name: getattr(self, name) for name in names}}

    @classmethod
    def at(cls, address: dict[str, Any], scan_id: str, path: Path, private_directory: Path) -> ArchiveSeries:
        """Restore a series from the index in `private_directory`, with only the credentials of its own PACS."""
        archive = Archive(address["archive"], private_directory)
        return cls(scan_id, path, named_by_uid=True, **{**address, "archive": archive})

    def _find_study(self) -> Study:
        """Only successful queries prove a deletion: a reverse proxy may respond with 404 during an outage."""
        study = self.archive.find_ct_study(self.study)
        if study and any(
            value(match, "SeriesInstanceUID") == self.series for match in self.archive.search_series(study)
        ):
            return study
        raise MissingImagesError(DELETED_MESSAGE)


def inspect_series(archive: Archive, study: Study, series_uid: str, count: int) -> ArchiveSeries | Skipped:
    """Classify a CT series of `count` instances by its headers. The body part is left to the images."""
    scan_id, path = safe_name(series_uid), Path(PATH_ROOT, safe_name(study.uid), safe_name(series_uid))
    metadata = archive.retrieve_series_metadata(study.uid, series_uid, count)
    headers = _prepare_datasets(path, _decode_headers(metadata), study)
    group = _select_main_group(headers)
    if group.skip or group.frames < _MIN_SLICE_COUNT:
        return Skipped(scan_id, path, group.skip or f"{group.frames} slices, too few for a chest")
    if _is_irregular_without_lungs(archive, (study.uid, series_uid), [(file, headers[file]) for file in group.files]):
        return Skipped(scan_id, path, "no lungs are in view")
    metadata_by_uid = {value(instance, "SOPInstanceUID"): instance for instance in metadata}
    return ArchiveSeries(
        id=scan_id,
        path=path,
        refusal=group.refuse,
        named_by_uid=True,
        identity=_apply_corrected_date(archive, study, series_uid, group.identity),
        archive=archive,
        study=study.uid,
        series=series_uid,
        count=len(metadata),
        digest=_hash_series(metadata_by_uid, metadata_by_uid[min(metadata_by_uid)]),
        instances_hash=_hash_instance_uids(metadata_by_uid),
        study_hash=hash_study_identity(study),
    )


def compute_series_digest(archive: Archive, study_uid: str, series_uid: str, count: int) -> str:
    """Hash a series' SOPInstanceUIDs, and the patient and study attributes of its first instance."""
    instance_uids = archive.search_instance_uids(study_uid, series_uid, count)
    return _hash_series(instance_uids, archive.retrieve_instance_metadata(study_uid, series_uid, instance_uids[0]))


def hash_study_identity(study: Study) -> str:
    """Hash the PatientIDs and the date under which the PACS lists the study."""
    return short_hash([value(match, "PatientID") for match in study.matches], study.date)


def _hash_series(instance_uids: Iterable[str], first_instance: Attributes) -> str:
    return short_hash(_hash_instance_uids(instance_uids), [value(first_instance, name) for name in _DIGEST_KEYWORDS])


def _hash_instance_uids(instance_uids: Iterable[str]) -> str:
    return short_hash(sorted(instance_uids))


def _decode_headers(metadata: Iterable[Attributes]) -> list[Dataset]:
    headers = []
    for instance in metadata:
        try:
            header = Dataset.from_json({key: instance[key] for key in instance.keys() & _HEADER_KEYS}, lambda *_: None)
        except (ValueError, TypeError) as error:
            raise InputError(
                "the PACS returned a header that cannot be decoded. Export the series as files."
            ) from error
        header.file_meta = FileMetaDataset()
        headers.append(header)
    return headers


def _prepare_datasets(directory: Path, datasets: Sequence[Dataset], study: Study) -> dict[File, Dataset]:
    for dataset in datasets:
        _apply_corrected_patient(dataset, study)
    return {File(directory / f"image {number}"): dataset for number, dataset in enumerate(datasets, start=1)}


def _apply_corrected_patient(dataset: Dataset, study: Study) -> None:
    """Copy the patient from the QIDO match, because some servers correct a PatientID only in their database."""
    if len(study.matches) > 1 or not _is_other_id(study.patient_id, stated_patient_id(dataset)):
        return
    attributes = {keyword: value(study.matches[0], keyword) for keyword in PATIENT_KEYWORDS}
    if not "".join(attributes.values()).isascii():
        dataset.decode()
        dataset.SpecificCharacterSet = "ISO_IR 192"
    for keyword, corrected_value in attributes.items():
        setattr(dataset, keyword, corrected_value)


def _is_other_id(listed_id: str, stored_id: str) -> bool:
    """A server may decode non-ASCII characters differently, drop them or replace them, so only the others count."""
    listed_ascii, stored_ascii = (re.sub(r"[^\x20-\x7e]|\?", "", patient_id) for patient_id in (listed_id, stored_id))
    if stored_id.isascii():
        return listed_id not in ("", stored_id)
    return bool(listed_id) and listed_id.isascii() and listed_ascii != stored_ascii


def _apply_corrected_date(archive: Archive, study: Study, series_uid: str, identity: Identity) -> Identity:
    """Use the QIDO match's StudyDate if it was corrected only in the server's database.

    If another series has that date, the match may merely repeat it, as Orthanc's does after the CT series alone were
    uploaded again with a corrected date. The images' date is then used.
    """
    listed_day = Identity.of(_decode_headers(study.matches[:1])[0]).day
    if listed_day in ("", identity.day):
        return identity
    for other_uid in {value(series, "SeriesInstanceUID") for series in archive.search_series(study)} - {series_uid}:
        instance_uid = archive.search_instance_uids(study.uid, other_uid)[0]
        if value(archive.retrieve_instance_metadata(study.uid, other_uid, instance_uid), "StudyDate") == study.date:
            return identity
    return replace(identity, day=listed_day)


def _select_main_group(datasets: dict[File, Dataset]) -> Group:
    """Return the series without its localizers and stray images."""
    groups = group_files([Item(file, dicom_kinds.kind_of(dataset)) for file, dataset in datasets.items()])
    return max(groups, key=lambda group: (not group.skip, group.frames))


def _is_irregular_without_lungs(archive: Archive, uids: tuple[str, str], headers: list[tuple[File, Dataset]]) -> bool:
    """Return whether the slices form no volume, as in many head CTs, and a sample of them shows no lung.

    Such a series would be refused before the lung network could reject it.
    """
    try:
        survey_series(headers, len(headers))
    except InputError:
        pass
    else:
        return False
    try:
        frames = [(frame, file) for file, header in headers for frame in frames_of(file, header, pixels=False)]
        frames.sort(key=lambda pair: pair[0].position_lps_mm[2])
        sample = frames[:: max(1, len(frames) // _SAMPLE_COUNT)]
        for file, instance_uid in {file: text(frame.header, "SOPInstanceUID") for frame, file in sample}.items():
            dataset = restate_pixel_tags(archive.retrieve_instance(*uids, instance_uid))
            if any(map(_may_show_lung, frames_of(file, dataset, pixels=True))):
                return False
    except Unavailable:
        raise
    except InputError:  # Reading the series reports the cause.
        return False
    return True


def _may_show_lung(frame: Frame) -> bool:
    """A slice without air may have wrong Hounsfield units, so it does not exclude lung."""
    lung_mask = ndimage.binary_opening((frame.hu > _LUNG_RANGE_HU[0]) & (frame.hu < _LUNG_RANGE_HU[1]), iterations=2)
    pixel_area_mm2 = (frame.steps_ji_mm**2).sum(axis=1).prod() ** 0.5
    return bool(frame.hu.min() > _MAX_AIR_HU or lung_mask.sum() * pixel_area_mm2 >= _MIN_LUNG_AREA_MM2)
