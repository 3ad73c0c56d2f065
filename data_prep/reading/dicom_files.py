"""Reading whole DICOM files, and decoding their pixels."""

from __future__ import annotations

import io
import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import pydicom
from pydicom import encaps, uid
from pydicom.datadict import dictionary_VR

from data_prep.errors import InputError
from data_prep.reading.containers import File, Opener
from data_prep.reading.dicom_values import tag_of, text, whole_number

_PIXEL_TAGS = (
    "SamplesPerPixel",
    "NumberOfFrames",
    "Rows",
    "Columns",
    "BitsAllocated",
    "BitsStored",
    "HighBit",
    "PixelRepresentation",
)
_GE_BIG_ENDIAN_PIXELS = "1.2.840.113619.5.2"
_ENCAPSULATED_UNCOMPRESSED, _DEFLATED_FRAMES = "1.2.840.10008.1.2.1.98", "1.2.840.10008.1.2.8.1"
_STANDARD_UID_ROOT, _ITEM_TAG = "1.2.840.10008.", b"\xfe\xff\x00\xe0"
_JPEG_FAMILY, _END_OF_IMAGE = "1.2.840.10008.1.2.4.", b"\xff\xd9"
_DECODERS = {  # In imagecodecs.
    **{f"{_JPEG_FAMILY}{number}": "jpeg8_decode" for number in (50, 51, 57, 70)},
    **{f"{_JPEG_FAMILY}{number}": "jpegls_decode" for number in (80, 81)},
    **{f"{_JPEG_FAMILY}{number}": "jpegxl_decode" for number in (110, 111, 112)},
}
_LOSSY_SYNTAXES = {f"{_JPEG_FAMILY}{number}" for number in (50, 51, 81, 91, 93, 111, 112, 203)}


def read_datasets(files: Sequence[File], *, pixels: bool = True) -> Iterator[tuple[File, pydicom.Dataset]]:
    with Opener() as opener:
        for file in files:
            try:
                with opener.open(file) as stream:
                    # Reading a member to its end verifies its checksum, and spares the archive pydicom's seeks.
                    source = io.BytesIO(stream.read()) if file.member else stream
                    dataset = pydicom.dcmread(source, force=True, stop_before_pixels=not pixels)  # type: ignore[arg-type]
                restate_pixel_tags(dataset)
            except Exception as error:  # pydicom and the archive readers raise many types for a damaged file.
                raise damaged(file) from error
            yield file, dataset


def stored_values(file: File, dataset: pydicom.Dataset, shape: tuple[int, int, int]) -> np.ndarray:
    if "PixelData" not in dataset:
        raise damaged(file)
    syntax = uid.UID(text(dataset.file_meta, "TransferSyntaxUID"))
    is_encapsulated = dataset["PixelData"].is_undefined_length or (dataset.PixelData or b"").startswith(_ITEM_TAG)
    try:
        if not is_encapsulated:
            return _decode_native(dataset, syntax, shape)
        if syntax in (_ENCAPSULATED_UNCOMPRESSED, _DEFLATED_FRAMES):
            return _decode_raw_frames(dataset, shape, is_deflated=syntax == _DEFLATED_FRAMES)
        if syntax.startswith(_JPEG_FAMILY):
            frames = _split_frames(dataset, frame_count=shape[0])
            if _DECODERS.get(syntax) != "jpegxl_decode":
                _validate_end_markers(frames)
            if syntax in _DECODERS:
                return _decoded_jpeg(frames, dataset, _DECODERS[syntax]).reshape(shape)
        return dataset.pixel_array.reshape(shape)
    except Exception as error:  # Each decoder raises its own types.
        if not is_encapsulated:
            raise damaged(file) from error
        name = syntax.name if syntax.startswith(_STANDARD_UID_ROOT) else "a private one"
        raise InputError(
            f"{file.location.name} is corrupt, or its compression ({name}) cannot be decoded. "
            "Export the series again without compression."
        ) from error


def is_slow_to_decode(dataset: pydicom.Dataset) -> bool:
    return "PixelData" in dataset and text(dataset.file_meta, "TransferSyntaxUID") in _DECODERS


def is_lossy(header: pydicom.Dataset) -> bool:
    """Encoders often leave the flag as it was, so a syntax that allows loss counts too."""
    flagged = whole_number(header, "LossyImageCompression") == 1
    return flagged or text(header.file_meta, "TransferSyntaxUID") in _LOSSY_SYNTAXES


def damaged(file: File) -> InputError:
    return InputError(f"{file.location.name} is truncated or corrupt. Copy or export the series again.")


def _decode_native(dataset: pydicom.Dataset, syntax: uid.UID, shape: tuple[int, int, int]) -> np.ndarray:
    """Decode pixels that are not encapsulated, also under a missing, private or wrongly compressed transfer syntax."""
    if syntax == _GE_BIG_ENDIAN_PIXELS:
        return _discard_unused_bits(np.frombuffer(dataset.PixelData, ">u2", math.prod(shape)), dataset).reshape(shape)
    if syntax in _LOSSY_SYNTAXES:
        dataset.LossyImageCompression = "01"
    if syntax not in uid.UncompressedTransferSyntaxes:
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset.pixel_array.reshape(shape)


def _decode_raw_frames(dataset: pydicom.Dataset, shape: tuple[int, int, int], *, is_deflated: bool) -> np.ndarray:
    """Decode encapsulated little-endian frames, for which pydicom has no decoder."""
    frames, frame_bytes = _split_frames(dataset, frame_count=shape[0]), 2 * shape[1] * shape[2]
    if is_deflated:
        frames = [_inflate_frame(frame, frame_bytes) for frame in frames]
    return _discard_unused_bits(np.frombuffer(b"".join(frames), "<u2"), dataset).reshape(shape)


def _inflate_frame(frame: bytes, frame_bytes: int) -> bytes:
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    inflated = decompressor.decompress(frame, frame_bytes + 1)
    if len(inflated) != frame_bytes or not decompressor.eof:
        raise EOFError(f"a frame inflates to {len(inflated)} bytes, not {frame_bytes}")
    return inflated


def _split_frames(dataset: pydicom.Dataset, frame_count: int) -> list[bytes]:
    if hasattr(encaps, "generate_frames"):
        return list(encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count))
    return list(encaps.generate_pixel_data_frame(dataset.PixelData, frame_count))  # MONAI Label needs pydicom 2.


def _validate_end_markers(frames: list[bytes]) -> None:
    """Raise if a JPEG frame is truncated, since the decoders would fill in the rest."""
    if not all(_END_OF_IMAGE in frame.rstrip(b"\0")[-16:] for frame in frames):
        raise EOFError("a frame has no end marker")


def _decoded_jpeg(frames: list[bytes], dataset: pydicom.Dataset, decoder: str) -> np.ndarray:
    """Of pydicom's own decoders for plain JPEG, one is under the GPL, and the other ends the process on a damaged file.

    These also let other threads run.
    """
    import imagecodecs

    return _discard_unused_bits(np.stack(list(map(getattr(imagecodecs, decoder), frames))), dataset)


def _discard_unused_bits(words: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    """Keep the low BitsStored bits of 16-bit words, with sign extension if the pixels are signed."""
    unused_bits = 16 - int(dataset.BitsStored)
    values = words.astype(np.uint16) << unused_bits
    return (values.view(np.int16) if dataset.PixelRepresentation else values) >> unused_bits


def restate_pixel_tags(dataset: pydicom.Dataset) -> pydicom.Dataset:
    """The decoders need these as whole numbers of the standard's types."""
    for keyword in _PIXEL_TAGS:
        element = dataset.get_item(tag_of(keyword))
        if element is not None and element.VR != "US":
            value = whole_number(dataset, keyword)
            del dataset[keyword]
            if value is not None:
                dataset.add_new(keyword, dictionary_VR(keyword), value)
    if "BitsAllocated" in dataset:  # Anonymisers drop these, and ITK assumes the same values.
        defaults = {
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "BitsStored": dataset.BitsAllocated,
        }
        for keyword, default in defaults.items():
            if not text(dataset, keyword):
                setattr(dataset, keyword, default)
    return dataset
