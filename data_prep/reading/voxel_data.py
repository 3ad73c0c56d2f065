"""Locating and decoding the voxel data of MetaImage and NRRD files.

ITK is not used for this: it misreads some file names, and returns a partly filled buffer for damaged data.
"""

import bz2
import os
import re
import unicodedata
from pathlib import Path
from typing import IO

import numpy as np
from isal import isal_zlib

from data_prep.errors import InputError
from data_prep.reading.text_headers import TextHeader

_CHUNK_BYTES = 1 << 20
_ZLIB_OR_GZIP = 32 + isal_zlib.MAX_WBITS
_MAX_FILE_COUNT = 1 << 16
_FILE_PATTERN = re.compile(r"(?P<format>(?:[^%]|%%)*%\d{0,2}[diu](?:[^%]|%%)*?)(?P<range>(?:\s+-?\d+){0,4})")
_WINDOWS_CODE_PAGES = ("cp1252", "gbk", "cp932", "cp949", "cp1251", "cp1250")
_NRRD_ENCODINGS = {"raw": "raw", "gz": "deflate", "gzip": "deflate", "bz2": "bzip2", "bzip2": "bzip2", "hex": "hex"}
_NRRD_ENCODINGS |= dict.fromkeys(("txt", "text", "ascii"), "text")


def find_data_files(header: TextHeader) -> list[Path]:
    """Return the detached data files in voxel order, whether or not they exist. Attached data has none."""
    name = header.fields.get("datafile" if header.is_nrrd else "elementdatafile", "LOCAL")
    if header.listed_files is not None:
        return [_resolve_file_name(header, listed_name) for listed_name in header.listed_files]
    if name.upper() == "LOCAL":
        return []
    path, pattern = _resolve_file_name(header, name), _FILE_PATTERN.fullmatch(name)
    if os.path.isfile(path) or not pattern:
        return [path]
    names = [pattern["format"] % number for number in _get_file_numbers(header, pattern)]
    return [_resolve_file_name(header, numbered_name) for numbered_name in names] if len(names) > 1 else [path]


def read_voxel_data(header: TextHeader, dtype: np.dtype, value_count: int) -> np.ndarray:
    """Return `value_count` values as a flat array in native byte order. Raises if any is missing or damaged."""
    data_files = find_data_files(header)
    if missing := [path for path in data_files if not os.path.isfile(path)]:
        raise InputError(f"its data file {missing[0].name!r} is missing. Copy it again, beside its header.")
    if header.listed_files is not None or len(data_files) > 1:
        _validate_file_count(header, len(data_files))
    values = np.empty(value_count, dtype)
    for path, block in zip(data_files or [header.path], values.reshape(len(data_files) or 1, -1), strict=True):
        with path.open("rb") as file:
            file.seek(0 if data_files else header.byte_count)
            _read_block(header, file, _get_encoding(header, path), block)
    return values.astype(dtype.newbyteorder("="), copy=False)


def _get_sizes(header: TextHeader) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", header.fields.get("sizes" if header.is_nrrd else "dimsize", ""))]


def _get_file_numbers(header: TextHeader, pattern: re.Match[str]) -> range:
    """Parse `first last step` of a printf pattern. MetaImage may omit them, and stops after the last slice."""
    numbers = [int(number) for number in pattern["range"].split()]
    slice_count = min([*_get_sizes(header)[-1:], _MAX_FILE_COUNT])
    first = numbers[0] if numbers else 1
    last = numbers[1] if len(numbers) > 1 else first + slice_count - 1
    step = (numbers[2] if len(numbers) > 2 else 1) or 1
    return range(first, last + (1 if step > 0 else -1), step)[: _MAX_FILE_COUNT if header.is_nrrd else slice_count]


def _validate_file_count(header: TextHeader, file_count: int) -> None:
    """Check that a list or a pattern names one file per slice, or per block of the stated dimension."""
    sizes, field = _get_sizes(header), header.fields["datafile" if header.is_nrrd else "elementdatafile"]
    stated = re.fullmatch(r"(?:LIST|.*(?:\s+-?\d+){3})\s+(\d)[dD]?", field)
    dimension = int(stated[1]) if stated else len(sizes) - 1
    expected_count = int(np.prod(sizes[dimension:]))
    if file_count != expected_count and (dimension < len(sizes) or not file_count):
        raise InputError(f"its header lists {file_count} data files, but needs {expected_count}. Export it again.")


def _resolve_file_name(header: TextHeader, name: str) -> Path:
    """Find a file whose name the header may spell in another Unicode normal form or in a Windows code page."""
    spellings = [name, name.strip('"')]
    if not name.isascii():
        spellings += [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
        name_bytes = name.encode(errors="surrogateescape")
        spellings += [name_bytes.decode(code_page, errors="replace") for code_page in _WINDOWS_CODE_PAGES]
    if not header.is_nrrd:  # MetaImage also finds a data file that was compressed afterwards.
        spellings.append(f"{name}.gz")
    paths = [header.path.parent / spelling for spelling in spellings]
    return next(filter(os.path.isfile, paths), paths[0])


def _get_encoding(header: TextHeader, data_file: Path) -> str:
    if not header.is_nrrd:
        if header.get_flag("compresseddata") or data_file.suffix == ".gz":
            return "deflate"
        return "raw" if header.get_flag("binarydata", default=True) else "text"
    encoding = header.fields.get("encoding", "").lower()
    if encoding not in _NRRD_ENCODINGS:
        raise InputError(f"its NRRD encoding is not one of {', '.join(_NRRD_ENCODINGS)}. Save it as raw or gzip.")
    return _NRRD_ENCODINGS[encoding]


def _read_block(header: TextHeader, file: IO[bytes], encoding: str, block: np.ndarray) -> None:
    """Fill `block` from `file`. A skip of -1 means that the voxels are the file's last bytes."""
    skip_bytes = int(header.fields.get("byteskip" if header.is_nrrd else "headersize", 0))
    for _ in range(int(header.fields.get("lineskip", 0))):
        if not file.readline():
            raise EOFError("line skip is past the end of the file")
    if not header.is_nrrd and skip_bytes > 0:  # MetaImage counts from the start of the file, before decompression.
        file.seek(skip_bytes)
        skip_bytes = 0
    if encoding == "raw":
        data_start = file.tell()
        end = file.seek(0, os.SEEK_END)
        start = end - block.nbytes if skip_bytes < 0 else data_start + skip_bytes
        file.seek(max(start, data_start))
        if file.readinto(block.view(np.uint8)) != block.nbytes:  # type: ignore[attr-defined]
            raise EOFError("the data is shorter than the header states")
    elif encoding == "text":
        file.seek(max(skip_bytes, 0), os.SEEK_CUR)
        block[:] = np.array(file.read().replace(b",", b" ").split()[: block.size], float).reshape(block.shape)
    else:
        data = _decode(file, encoding, block.nbytes + max(skip_bytes, 0))
        offset = len(data) - block.nbytes if skip_bytes < 0 else skip_bytes
        block[:] = np.frombuffer(data, block.dtype, block.size, offset)


def _decode(file: IO[bytes], encoding: str, min_bytes: int) -> bytes | bytearray:
    """Decode the rest of `file`, verifying its checksums. Output of over twice `min_bytes` counts as damage."""
    max_bytes = 2 * min_bytes + _CHUNK_BYTES
    if encoding == "hex":
        return bytes.fromhex("".join(file.read().decode().split()))
    if encoding == "bzip2":
        with bz2.open(file) as stream:
            decoded = stream.read(max_bytes)
        if len(decoded) == max_bytes:
            raise EOFError("the compressed data is longer than the header states")
        return decoded
    decompressor, output, pending = isal_zlib.decompressobj(_ZLIB_OR_GZIP), bytearray(), b""
    while not (decompressor.eof and len(output) >= min_bytes):
        if decompressor.eof:  # A gzip file may have several members.
            decompressor, pending = isal_zlib.decompressobj(_ZLIB_OR_GZIP), decompressor.unused_data
        pending = pending or file.read(_CHUNK_BYTES)
        chunk = decompressor.decompress(pending, 16 * _CHUNK_BYTES)
        if not (chunk or pending) or len(output) > max_bytes:
            raise EOFError("the compressed data has the wrong length")
        output += chunk
        pending = decompressor.unconsumed_tail
    return output
