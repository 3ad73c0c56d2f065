"""Reading a DICOM series as a scan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from pydicom import Dataset

from data_prep.errors import InputError
from data_prep.reading.containers import File
from data_prep.reading.dicom_files import is_lossy, is_slow_to_decode
from data_prep.reading.dicom_frames import Frame, frames_of, shape_of, validate_intercepts
from data_prep.reading.dicom_stack import Stack
from data_prep.reading.identity import shared_ids, stated_patient_id, study_date
from data_prep.reading.scan import DicomOrigin, Scan, check_size
from data_prep.volume import Volume

Datasets = Iterable[tuple[File, Dataset]]


def read_series(scan_id: str, datasets: Datasets, count: int) -> Scan:
    """`count` is the number of files, by which a series that is too large is refused at its first."""
    frames = _frames(datasets, count, pixels=True)
    validate_intercepts(frames)
    stack = Stack.of(frames)
    files_headers = [frame.header for frame in frames if frame.number == 1]
    origin = DicomOrigin(
        headers=[frame.header for frame in stack.frames],
        frame_numbers=[frame.number for frame in stack.frames],
        slice_numbers=[
            index if frame.instance is None else frame.instance for index, frame in enumerate(stack.frames, 1)
        ],
        positions_lps_mm=stack.positions_lps_mm,
        all_headers=files_headers,
    )
    return Scan(
        id=scan_id,
        volume=Volume(torch.from_numpy(stack.hounsfield()), stack.grid),
        slice_mm=stack.slice_mm,
        patient_id=_patient_id(frames),
        study_date=study_date(origin.headers[0]),
        dicom=origin,
        lossy=any(map(is_lossy, files_headers)),
    )


def survey_series(datasets: Datasets, count: int) -> tuple[Stack, str | None]:
    """The slices' places and the patient id, from the headers alone."""
    frames = _frames(datasets, count, pixels=False)
    return Stack.of(frames), _patient_id(frames)


def _frames(datasets: Datasets, file_count: int, *, pixels: bool) -> list[Frame]:
    def own(file: File, dataset: Dataset) -> list[Frame]:
        return list(frames_of(file, dataset, pixels=pixels))

    parts: list[list[Frame] | Future[list[Frame]]] = []
    with ThreadPoolExecutor(torch.get_num_threads()) as decoders:
        total = 0
        for file, dataset in datasets:
            count, *plane = shape_of(file, dataset)
            check_size((max(total := total + count, file_count, 2), *plane))
            parts.append(decoders.submit(own, file, dataset) if is_slow_to_decode(dataset) else own(file, dataset))
    return [frame for part in parts for frame in (part.result() if isinstance(part, Future) else part)]


def _patient_id(frames: Sequence[Frame]) -> str | None:
    shared = shared_ids(stated_patient_id(frame.header) for frame in frames)
    if len(shared) > 1:
        raise InputError("its slices are of several patients. Export each patient's series with a UID of its own.")
    return shared[0] if shared else None
