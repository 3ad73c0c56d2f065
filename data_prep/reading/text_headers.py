"""The text headers of MetaImage and NRRD files: their fields, voxel type and geometry."""

from __future__ import annotations

import re
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_prep.errors import InputError

MM_PER_UNIT = {"": 1.0, "?": 1.0, "mm": 1.0, "millimeter": 1.0, "cm": 10.0, "centimeter": 10.0, "m": 1e3, "meter": 1e3}
MM_PER_UNIT |= dict.fromkeys(("um", "µm", "micron", "micrometer"), 1e-3)
NRRD_SUFFIXES, METAIMAGE_SUFFIXES = (".nrrd", ".nhdr"), (".mha", ".mhd")
_ANATOMICAL_SPACES = ("right-anterior-superior", "left-anterior-superior", "left-posterior-superior")
_MAX_HEADER_BYTES = 1 << 22
_NRRD_STORAGE_FIELDS = ("datafile", "encoding", "lineskip", "byteskip", "endian")
_ITK_LOCK = threading.Lock()  # itk loads its modules on first use, and not safely from two threads.


def no_geometry(cause: str) -> InputError:
    return InputError(f"its header has no usable geometry: {cause}. Export it again from the original DICOM.")


@dataclass(frozen=True)
class TextHeader:
    """A parsed header.

    Attributes:
        fields: The format's own fields, by lower-case name without spaces.
        key_values: NRRD's custom `key:=value` pairs, such as 3D Slicer's segment metadata.
        listed_files: The file names that follow a data file field of `LIST`.
        byte_count: The offset at which attached voxel data starts.
    """

    path: Path
    is_nrrd: bool
    fields: dict[str, str]
    key_values: dict[str, str]
    listed_files: list[str] | None
    byte_count: int
    itk_header: bytes

    @classmethod
    def read(cls, path: Path) -> TextHeader:
        is_nrrd = path.suffix.lower() in NRRD_SUFFIXES
        data_field = "datafile" if is_nrrd else "elementdatafile"
        fields, key_values, listed_files, itk_lines = {}, {}, None, []
        with path.open("rb") as file:
            while file.tell() < _MAX_HEADER_BYTES and (raw_line := file.readline(_MAX_HEADER_BYTES)):
                line = raw_line.decode("utf-8-sig", errors="surrogateescape").strip()
                if is_nrrd and not line:
                    break
                if line.startswith("#"):
                    continue
                name, value = [*re.split(":" if is_nrrd else "[=:]", line, maxsplit=1), ""][:2]
                if is_nrrd and value.startswith("="):
                    key_values[name] = value[1:]
                    continue
                name = name.replace(" ", "").lower()
                fields[name] = value.strip()
                if name not in (_NRRD_STORAGE_FIELDS if is_nrrd else (data_field,)):
                    itk_lines.append(line)
                if name == data_field and re.fullmatch(r"LIST(\s+\d[dD]?)?", fields[name]):
                    lines = file.read(_MAX_HEADER_BYTES).decode(errors="surrogateescape").splitlines()
                    listed_files = [file_name.strip() for file_name in lines if file_name.strip()]
                if name == data_field and not is_nrrd:
                    break
            byte_count = file.tell()
        itk_lines += ["encoding: raw", "endian: little", ""] if is_nrrd else ["ElementDataFile = LOCAL"]
        itk_header = "".join(f"{line}\n" for line in itk_lines).encode(errors="surrogateescape")
        return cls(path, is_nrrd, fields, key_values, listed_files, byte_count, itk_header)

    def read_image_information(self) -> Any:
        """Return an `itk.ImageIOBase` with the size, voxel type and geometry.

        ITK gets a copy of the header that names no data file, because it takes any `%` in that name for a printf
        pattern, and then returns uninitialised memory or ends the process.
        """
        with _ITK_LOCK:
            import itk

            image_io = itk.NrrdImageIO.New() if self.is_nrrd else itk.MetaImageIO.New()
        with tempfile.TemporaryDirectory() as directory:
            header_path = Path(directory, "header.nrrd" if self.is_nrrd else "header.mha")
            header_path.write_bytes(self.itk_header)
            image_io.SetFileName(str(header_path))
            image_io.ReadImageInformation()
        return image_io

    def get_dtype(self, image_io: Any) -> np.dtype:
        type_name = image_io.GetComponentTypeAsString(image_io.GetComponentType())
        kind = "f" if type_name in ("float", "double") else "u" if type_name.startswith("unsigned") else "i"
        if self.is_nrrd:
            is_big_endian = self.fields.get("endian", "").lower() == "big"
        else:
            is_big_endian = self.get_flag("binarydatabyteordermsb", default=self.get_flag("elementbyteordermsb"))
        return np.dtype(f"{'>' if is_big_endian else '<'}{kind}{image_io.GetComponentSize()}")

    def get_flag(self, name: str, default: bool = False) -> bool:
        """Return a boolean field of a MetaImage header."""
        return self.fields[name].lower().startswith(("t", "1")) if name in self.fields else default

    @property
    def channel_axis(self) -> int:
        """The index of the non-spatial axis, if there is one. Axis 0 varies fastest in the file."""
        directions = re.findall(r"none|\(.*?\)", self.fields.get("spacedirections", ""))
        return directions.index("none") if "none" in directions else 0

    def check_geometry_is_stated(self) -> None:
        """ITK would assume 1 mm and LPS."""
        if not self.is_nrrd:
            if not self.fields.keys() & {"elementspacing", "elementsize"}:
                raise no_geometry("it lacks 'ElementSpacing'")
        elif "spacedirections" not in self.fields:
            raise no_geometry("it lacks 'space directions'")
        elif not self.fields.get("space", "").lower().startswith((*_ANATOMICAL_SPACES, "ras", "las", "lps")):
            raise no_geometry("its 'space' does not say where the patient's left and head are")

    def mm_per_unit(self) -> list[float]:
        """For x, y and z."""
        stated = self.fields.get("spaceunits" if self.is_nrrd else "distanceunits", "").lower()
        units = [
            re.sub("tres?$|ters$", "ter", unit).replace("microns", "micron") for unit in re.findall(r'[^\s"]+', stated)
        ]
        if not set(units) <= MM_PER_UNIT.keys():
            raise no_geometry("its unit of length is none of mm, cm, m and um")
        scales = [MM_PER_UNIT[unit] for unit in units] or [1.0]
        return (scales * 3)[:3]
