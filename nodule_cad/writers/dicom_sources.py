"""The source images that DICOM results refer to.

highdicom needs regular, valid, single-frame sources, which real series often are not. So it is given stand-ins, one
for each plane that shows a nodule, and its references are then pointed at the true images.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.uid import UID, CTImageStorage, EnhancedCTImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from data_prep.reading.dicom_stack import SAME_PLACE_MM
from data_prep.reading.dicom_values import is_uid, text
from data_prep.reading.scan import DicomOrigin, Scan
from data_prep.reading.sources import short_hash
from nodule_cad.writers.dicom_patient import REQUIRED_KEYWORDS

_AXIAL_COSINE = 0.99


class OnImage(NamedTuple):
    """Points on one source image, in pixels from its top left corner. `frame_numbers` is for a multi-frame file."""

    sop_class: str
    instance: str
    frame_numbers: list[int] | None
    columns_and_rows: np.ndarray


@dataclass(frozen=True, eq=False)
class SourceImages:
    scan: Scan
    origin: DicomOrigin

    @cached_property
    def step_mm(self) -> float:
        """From one plane of the scan's grid to the next, along their normal."""
        grid = self.scan.volume.grid
        return round(grid.voxel_mm3 / grid.spacing_kji_mm[1:].prod(), 6)

    @property
    def series_uid(self) -> str:
        return self._shared_uids["SeriesInstanceUID"]

    @property
    def study_uid(self) -> str:
        return self._shared_uids["StudyInstanceUID"]

    @property
    def frame_of_reference_uid(self) -> str:
        return self._shared_uids["FrameOfReferenceUID"]

    @property
    def is_axial(self) -> bool:
        return bool(abs(self._normal[2]) > _AXIAL_COSINE)

    def image_at(self, points_lps_mm: np.ndarray) -> OnImage:
        """The image nearest to the points."""
        corners = self.origin.positions_lps_mm
        index = int(np.abs((corners - points_lps_mm.mean(axis=0)) @ self._normal).argmin())
        header, grid = self.origin.headers[index], self.scan.volume.grid
        steps = (grid.kji_to_lps[:3, :3] / grid.spacing_kji_mm**2)[:, [2, 1]]
        frames = [self.origin.frame_numbers[index]] if _has_frames(header) else None
        return OnImage(*self._identities[id(header)], frames, (points_lps_mm - corners[index]) @ steps + 0.5)

    def as_evidence(self) -> list[Dataset]:
        """Each source image's identity, as highdicom checks a report's references against it."""
        images = []
        for sop_class, instance in dict.fromkeys(self._identities.values()):
            uids: dict[Any, Any] = {**self._shared_uids, "SOPClassUID": sop_class, "SOPInstanceUID": instance}
            images.append(image := Dataset())
            image.update(uids)
        return images

    def stand_ins(self, planes: list[int]) -> list[Dataset]:
        """An image for each of these planes of the scan's grid. None names the patient: highdicom may print that."""
        grid = self.scan.volume.grid
        _, to_row, to_column = (grid.kji_to_lps[:3, :3] / grid.spacing_kji_mm).T
        shared: dict[Any, Any] = {
            **dict.fromkeys(REQUIRED_KEYWORDS, ""),
            "SOPClassUID": CTImageStorage,
            "Modality": "CT",
            **self._shared_uids,
            "Rows": grid.shape[1],
            "Columns": grid.shape[2],
            "ImageOrientationPatient": _decimals(np.append(to_column, to_row)),
            "PixelSpacing": _decimals(grid.spacing_kji_mm[1:]),
            "SliceThickness": self.step_mm,
            "LossyImageCompression": "01" if self.scan.lossy else "00",
        }
        images = [Dataset() for _ in planes]
        for image, plane in zip(images, planes, strict=True):
            image.update(shared)
            image.SOPInstanceUID = f"2.25.{plane}"
            image.ImagePositionPatient = _decimals(grid.lps_from_kji([plane, 0, 0]))
        return images

    def point_at_true_images(self, segmentation: Dataset) -> None:
        """The segmentation lists every source image, and each of its frames names the nearest."""
        segmentation.SourceImageSequence = self.references()
        segmentation.ReferencedSeriesSequence[0].ReferencedInstanceSequence = self.references()
        for frame in segmentation.PerFrameFunctionalGroupsSequence:
            place = np.array(frame.PlanePositionSequence[0].ImagePositionPatient, dtype=float)
            distances = np.linalg.norm(self.origin.positions_lps_mm - place, axis=1)
            index = int(distances.argmin())
            header = self.origin.headers[index]
            for derivation in frame.get("DerivationImageSequence") or ():
                (source,) = derivation.SourceImageSequence
                source.ReferencedSOPClassUID, source.ReferencedSOPInstanceUID = self._identities[id(header)]
                source.SpatialLocationsPreserved = "YES" if distances[index] <= SAME_PLACE_MM else "NO"
                if _has_frames(header):
                    source.ReferencedFrameNumber = self.origin.frame_numbers[index]

    def references(self) -> list[Dataset]:
        """An item for each source image."""
        items = []
        for sop_class, instance in dict.fromkeys(self._identities.values()):
            items.append(item := Dataset())
            item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class, instance
        return items

    @cached_property
    def _normal(self) -> np.ndarray:
        normal = np.cross(*self.scan.volume.grid.kji_to_lps[:3, 1:3].T)
        return normal / np.linalg.norm(normal)

    @cached_property
    def _identities(self) -> dict[int, tuple[str, str]]:
        """The class and instance UID of each file, by the `id` of its header."""
        headers = self.origin.all_headers
        stated = [text(header, "SOPInstanceUID") for header in headers]
        in_meta = [text(header.file_meta, "MediaStorageSOPInstanceUID") for header in headers]
        made = [generate_uid(entropy_srcs=[self._content, str(index)]) for index in range(len(headers))]
        slices = {id(header) for header in self.origin.headers}

        def usable(uids: list[str]) -> bool:
            of_slices = {uid for header, uid in zip(headers, uids, strict=True) if id(header) in slices}
            return all(map(is_uid, uids)) and len(of_slices) == len(slices)

        mended = [uid if is_uid(uid) else other for uid, other in zip(stated, made, strict=True)]
        instances = next(filter(usable, (stated, in_meta, mended)), made)
        return {id(header): (_sop_class(header), uid) for header, uid in zip(headers, instances, strict=True)}

    @cached_property
    def _shared_uids(self) -> dict[str, str]:
        """One that is not valid is made from the images, so that it is the same each time, and no other patient's."""
        uids: dict[str, str] = {}
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
            stated = (text(header, keyword) for header in self.origin.headers)
            valid = next(filter(is_uid, stated), None)
            is_usable = valid and valid not in uids.values()
            uids[keyword] = str(valid if is_usable else generate_uid(entropy_srcs=[self._content, keyword]))
        return uids

    @cached_property
    def _content(self) -> str:
        hu = self.scan.volume.numpy()
        return short_hash(hu[len(hu) // 2].tobytes(), self.scan.id, self.scan.patient_id)


def _has_frames(header: Dataset) -> bool:
    return int(header.get("NumberOfFrames") or 1) > 1


def _sop_class(header: Dataset) -> str:
    stated = UID(text(header, "SOPClassUID"))
    if stated.keyword:
        return stated
    return EnhancedCTImageStorage if "PerFrameFunctionalGroupsSequence" in header else CTImageStorage


def _decimals(values: np.ndarray) -> list[str]:
    return [format_number_as_ds(value) for value in values.round(8).tolist()]
