"""The development data, as the benchmarks read it."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from data_prep.annotations import tables
from data_prep.annotations.tables import Sphere
from data_prep.reading.discovery import read_scan
from data_prep.reading.scan import Scan
from data_prep.reading.volume_files import read_volume_file
from data_prep.volume import Volume


@dataclass(frozen=True)
class Development:
    """The folders of images and of tables. docs/accuracy.md says what they hold."""

    images: Path
    tables: Path

    @staticmethod
    def parser(description: str | None) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("images", type=Path, help="the folder with crops/, outlines/, scans/ and so on")
        parser.add_argument("tables", type=Path, help="the folder with split.csv, crops.csv, readers.csv and luna16/")
        parser.add_argument("--bundles", type=Path, help="other bundles than the shipped")
        return parser

    @cached_property
    def nodules(self) -> dict[str, list[Sphere]]:
        return tables.read_spheres([self.tables / "luna16" / "annotations.csv"])

    @cached_property
    def excluded(self) -> dict[str, list[Sphere]]:
        files = [self.tables / "luna16" / "annotations_excluded.csv", self.tables / "masses_ignored.csv"]
        return tables.read_spheres(files, excluded=True)

    @cached_property
    def readers(self) -> dict[str, list[tables.Row]]:
        """Each reader's ratings and axes, by crop."""
        columns = ("name", "calcification", "malignancy", "spiculation", "long_axis_mm", "short_axis_mm")
        by_crop: dict[str, list[tables.Row]] = {}
        for row in tables.read_rows(self.tables / "readers.csv", columns):
            by_crop.setdefault(row.text("name"), []).append(row)
        return by_crop

    def lobes(self, scan: Scan) -> np.ndarray:
        """The public mask on the scan's grid, recoded to 1 to 5."""
        values, grid = read_volume_file(self.images / "lobes" / f"{scan.id}_LobeSegmentation.nrrd")
        labels = (values.astype(int) & 255) - 3
        mask = np.where((labels >= 1) & (labels <= 5), labels, 0).astype(np.uint8)
        return Volume(torch.from_numpy(mask), grid).resample(scan.volume.grid, nearest=True).numpy()

    def scan_folders(self, split: str = "dev") -> list[Path]:
        rows = tables.read_rows(self.tables / "split.csv", ("patient_id", "split"))
        patients = sorted({row.text("patient_id") for row in rows if row.text("split") == split})
        return [folder for patient in patients if (folder := self.images / "scans" / patient).is_dir()]

    def scans(self, split: str = "dev") -> Iterator[Scan]:
        return map(read_scan, self.scan_folders(split))

    def crops(self, split: str = "dev") -> Iterator[tuple[Scan, Sphere, tables.Row]]:
        columns = ("name", "split", *tables.COORDINATES, "diameter_mm", "texture", "calcification")
        for row in tables.read_rows(self.tables / "crops.csv", columns):
            if row.text("split") == split:
                scan = read_scan(self.images / "crops" / split / f"{row.text('name')}.mha")
                yield scan, Sphere(row.center_lps_mm(), row.number("diameter_mm"), tables.texture(row)), row
