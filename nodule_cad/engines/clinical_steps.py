"""The steps of `postprocessing` that turn marks into a result. Each takes a dictionary, and returns it with more.

The inferer leaves its marks in `pred`. The steps add `measured`, then `examined`, and put the label map in `pred`.
"""

import logging
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.transforms import MapTransform, Transform

from data_prep.annotations.patients import Patients
from data_prep.errors import InputError
from data_prep.volume import Volume
from nodule_cad import options
from nodule_cad.clinical.corrections import corrected
from nodule_cad.clinical.examined import Examined
from nodule_cad.clinical.findings import Measured
from nodule_cad.clinical.follow_up import FollowUp
from nodule_cad.clinical.rating import rated
from nodule_cad.clinical.visits import Visit
from nodule_cad.engines.loading import Data, as_meta_tensor


def patients_table(option: object) -> Patients:
    return Patients(None if option is None else options.path("patients", option))


class MeasureNodulesd(MapTransform):
    """Outlines and measures the marks that reach the threshold, and lays a reader's `corrections` over them."""

    def __init__(self) -> None:
        super().__init__("pred")  # By this class of its first step, MONAI Deploy knows that a chain takes dictionaries.

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        measured = replace(Measured.of(data["scan"], data["pred"]), notes=data.get("notes", ()))
        if data.get("corrections") and measured.marked.pipeline.calibration:
            measured = corrected(measured, data["corrections"])
        return {**data, "measured": measured}


class FollowUpd(Transform):
    """Compares with a cohort's `earlier` visits, or with a `prior` after preprocessing and the inferer.

    See `FollowUp` for the settings.
    """

    def __init__(self, **settings: float) -> None:
        self.follow_up = FollowUp(**settings)

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        if prior := data.get("prior"):
            visit = Visit.of_prior(Measured.of(prior["scan"], prior["pred"]))
            return {**data, "earlier": [visit], "measured": self.follow_up.with_prior(data["measured"], visit)}
        if visits := data.get("earlier"):
            return {**data, "measured": self.follow_up.through(data["measured"], visits)}
        return dict(data)


class RateExamd(Transform):
    """Gives the exam its category, risks, advice and warnings. `patients` is a table of what is known of them."""

    def __init__(self, *, guideline: object = "lung-rads", patients: object = None) -> None:
        self.guideline = options.one_of("guideline", guideline, options.GUIDELINES)
        self.patients = patients_table(patients)

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        # In a batch, `listed` is the scan's row of the table as it was read for this run.
        patient = (Patients(None) if "listed" in data else self.patients).of(data["scan"], data.get("listed"))
        return {**data, "examined": rated(data["measured"], patient, self.guideline, data.get("patient"))}


class LabelMapd(Transform):
    """The bundle's label map, as [1, i, j, k] on the scan's own grid: lungs, lobes, candidates or nodules."""

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        examined: Examined = data["examined"]
        masks = {"lungs": examined.lung_mask, "lobes": examined.lobe_mask, "candidates": examined.candidate_mask}
        mode = examined.result.mode
        labels = np.asarray(masks[mode]()) if mode in masks else examined.nodule_mask(numbered=False)
        volume = Volume(torch.from_numpy(labels), examined.scan.volume.grid)
        return {**data, "pred": as_meta_tensor(volume, filename_or_obj=examined.scan.id)}


class RefuseLimitedd(Transform):
    """For a caller that passes on only the label map, in which a scan with warnings would look like a clean one."""

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        if warnings := data["examined"].result.warnings:
            raise InputError(" ".join(warnings))
        return dict(data)


class AnswerMonaiLabeld(Transform):
    """In a request of MONAI Label, puts the result where its writers look. It drops scores, so boxes are findings."""

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        if "image_path" not in data:
            return dict(data)
        result = data["examined"].result
        for warning in result.warnings:
            logging.getLogger(__name__).warning(warning)
        boxes = torch.tensor([[*f.center_lps_mm, *[f.diameter_mm] * 3] for f in result.findings]).reshape(-1, 6)
        classes = torch.zeros(len(boxes), dtype=torch.long)
        told: dict[Hashable, Any] = {
            "result": {"warnings": list(result.warnings)},
            "description": " ".join(result.warnings),
        }
        return {**data, **told, "box": boxes, "label": classes, "label_map": data["pred"], "pred": data["pred"][0]}
