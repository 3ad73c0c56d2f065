"""The prepared data format: `manifest.json`, and a folder for each case with its 1 mm axial arrays."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from data_prep.annotations.tables import Sphere
from data_prep.errors import InputError
from data_prep.files import read_json, read_json_object, write_json
from data_prep.geometry import Grid, Point, Shape, as_point, as_shape
from data_prep.reading.scan import Scan
from data_prep.volume import Volume

FORMAT, FORMAT_VERSION = "nodule-cad prepared data", 1
MANIFEST = "manifest.json"
CASE_FILES = ("image.npy", "lungs.npy", "nodules.npy", "lobes.npy", "lung_points.npy", "case.json")  # The last ends it.
SPLITS = ("train", "dev", "test")

# Hounsfield units (int16); the codes of `lung_codes` (uint8); the nodules' share of each voxel, 0 to 255 (uint8);
# and, in a case that has them, the lobes (uint8).
Layer = Literal["image", "lungs", "nodules", "lobes"]


@dataclass(frozen=True, eq=False)
class Case:
    """A whole scan, or a crop about its first nodule. Its arrays stay on disk."""

    folder: Path
    seriesuid: str
    patient: str
    split: str
    fold: int | None  # LUNA16's subset.
    is_crop: bool
    shape: Shape
    origin_lps_mm: Point
    slice_mm: float
    nodules: tuple[Sphere, ...]
    outlined: tuple[bool, ...]
    excluded: tuple[Sphere, ...]
    fingerprint: str
    lungs_from: str = "unknown"  # "mask" or "thresholding". Version 0.1 did not keep it.
    has_lobes: bool = False
    rejected: tuple[Sphere, ...] = ()

    @property
    def id(self) -> str:
        return self.folder.name

    @cached_property
    def grid(self) -> Grid:
        return Grid.axial(self.shape, self.origin_lps_mm)

    def array(self, layer: Layer) -> np.ndarray:
        return np.load(self.folder / f"{layer}.npy", mmap_mode="c")

    def volume(self, layer: Layer) -> Volume:
        return Volume(torch.from_numpy(self.array(layer)), self.grid)

    def scan(self) -> Scan:
        return Scan(self.id, self.volume("image"), self.slice_mm)

    def lung_points_kji(self) -> np.ndarray:
        """Places inside the lungs to draw patches from."""
        return np.load(self.folder / "lung_points.npy", mmap_mode="r")

    def save(self) -> None:
        write_json(self.folder / "case.json", {key: value for key, value in asdict(self).items() if key != "folder"})

    @classmethod
    def load(cls, folder: Path) -> Case:
        stored = read_json(folder / "case.json")
        for key in ("nodules", "excluded", "rejected"):
            stored[key] = tuple(
                Sphere(**{**s, "center_lps_mm": as_point(s["center_lps_mm"])}) for s in stored.get(key, ())
            )
        stored.update(shape=as_shape(stored["shape"]), origin_lps_mm=as_point(stored["origin_lps_mm"]))
        return cls(folder, **{**stored, "outlined": tuple(stored["outlined"])})


def write_manifest(folder: Path, cases: list[Case]) -> None:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, "cases": [case.id for case in cases]}
    write_json(folder / MANIFEST, content)


def load_cases(folder: str | Path, split: str = "all", fold: int | None = None) -> list[Case]:
    """The cases of one split, or of `all`. With a `fold`, that subset is the test split and in no other."""
    if (content := read_json_object(Path(folder) / MANIFEST)).get("format") != FORMAT:
        raise InputError(f"{folder} is not prepared data. Run 'nodule-cad prepare' and give its output folder.")
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {content['format_version']}. Upgrade nodule-cad to read it.")
    if split not in (*SPLITS, "all"):
        raise InputError(f"split is {split!r}. Use one of {', '.join(SPLITS)} or all.")
    cases = [Case.load(Path(folder) / "cases" / name) for name in content["cases"]]
    held_out = {case.patient for case in cases if fold is not None and case.fold == fold}
    if fold is not None and split == "test":
        return [case for case in cases if case.fold == fold]
    return [case for case in cases if split in (case.split, "all") and case.patient not in held_out]
