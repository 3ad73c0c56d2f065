"""The steps of `postprocessing` that write a scan's files. They act only in a batch, which gives them a `delivery`."""

from __future__ import annotations

import threading
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydicom
from monai.transforms import Transform

from data_prep.errors import InputError
from nodule_cad.clinical.examined import Examined
from nodule_cad.engines.loading import Data
from nodule_cad.store.results import Result
from nodule_cad.writers.markups import write_markups
from nodule_cad.writers.masks import write_masks

_ONE_AT_A_TIME = threading.Lock()  # The writers' libraries make no promise about threads.


@dataclass
class Delivery:
    """The `outputs` that are wanted in `folder`. The writers note which result they wrote, and their errors.

    `source` is the scan's path as it was typed, and `replaces` the folder with its earlier result.
    """

    folder: Path
    outputs: Collection[str]
    source: str
    replaces: Path
    written: list[Result] = field(default_factory=list)
    errors: dict[str, Exception] = field(default_factory=dict)


class _Writer(Transform):
    output: str

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        delivery: Delivery | None = data.get("delivery")
        if delivery and self.output in delivery.outputs:
            delivery.written.append(data["examined"].result)
            try:
                with _ONE_AT_A_TIME:
                    self.write(data["examined"], delivery)
            except Exception as error:  # It must not cost the other outputs.
                delivery.errors[self.output] = error
        return dict(data)

    def write(self, examined: Examined, delivery: Delivery) -> None:
        raise NotImplementedError


class WriteMasksd(_Writer):
    output = "masks"

    def write(self, examined: Examined, delivery: Delivery) -> None:
        write_masks(examined, delivery.folder)


class WriteMarkupsd(_Writer):
    output = "markups"

    def write(self, examined: Examined, delivery: Delivery) -> None:
        write_markups(examined.result, delivery.folder / "markups.mrk.json")


class WriteReportd(_Writer):
    output = "report"

    def write(self, examined: Examined, delivery: Delivery) -> None:
        from nodule_cad.writers.report import write_report

        write_report(examined, delivery.source, delivery.folder / "report.html")


class WriteDicomd(_Writer):
    output = "dicom"

    def write(self, examined: Examined, delivery: Delivery) -> None:
        if examined.scan.dicom:  # highdicom is imported only when it is needed.
            if int(pydicom.__version_info__[0]) < 3:  # As in the MONAI Label environment.
                raise InputError(
                    f"writing DICOM needs pydicom 3, but {pydicom.__version__} is installed. "
                    "Run nodule-cad outside the MONAI Label environment, or omit dicom from --outputs."
                )
            from nodule_cad.writers.dicom import write_dicom

            write_dicom(examined, delivery.folder, delivery.replaces)
