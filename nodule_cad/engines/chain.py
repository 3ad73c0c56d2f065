"""One scan's way through a config: `preprocessing`, the `inferer`, and `postprocessing`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from torch import nn

from data_prep.errors import InputError
from data_prep.volume import Volume
from nodule_cad.clinical.examined import Examined
from nodule_cad.clinical.pairs import days_between
from nodule_cad.detection.pipeline import Pipeline
from nodule_cad.engines.inferer import PipelineInferer
from nodule_cad.engines.loading import applied, as_volume
from nodule_cad.store.configs import Config, build, read_config
from nodule_cad.store.layout import PIPELINE, find_bundle

Item = dict[str, Any]


def pipeline_config(bundles: Path | None = None, overlays: Sequence[Path] = (), **settings: object) -> Config:
    """The pipeline's `inference.json`, from the shipped bundles or from a folder of others."""
    return {**read_config(find_bundle(PIPELINE, bundles), "inference.json", *overlays), **settings}


@dataclass(frozen=True, eq=False)
class Chain:
    """Every way in runs these parts in this order. MONAI Label does so by itself, from the same config."""

    preprocessing: Callable[[Item], Item]
    inferer: PipelineInferer
    network: nn.Module
    postprocessing: Callable[[Item], Item]

    @classmethod
    def of(cls, config: Config) -> Chain:
        parser = ConfigParser(config)
        return cls(*(build(parser, item) for item in ("preprocessing", "inferer", "network", "postprocessing")))

    @property
    def pipeline(self) -> Pipeline:
        return self.inferer.pipeline(self.network)

    def __call__(
        self,
        image: object,
        prior: object = None,
        *,
        scan_date: date | None = None,
        prior_date: date | None = None,
        is_crop: bool = False,
    ) -> Item:
        """Nothing is written. All of a crop is searched, whatever the `search_region`."""
        item = self.load(image, scan_date, is_crop=is_crop)
        if prior is not None:
            earlier = self.load(prior, prior_date, is_crop=is_crop)
            days_between(item["scan"], earlier["scan"])  # Refuse a wrong pair before any search.
            item["prior"] = self.search(earlier)
        return self.finish(self.search(item))

    def examine(self, image: object, prior: object = None, **options: Any) -> Examined:
        return self(image, prior, **options)["examined"]

    def load(self, image: object, day: date | None = None, *, is_crop: bool = False) -> Item:
        item = applied(self.preprocessing, {"image": image, "is_crop": is_crop})
        if not isinstance(item, dict) or "scan" not in item:
            raise InputError("preprocessing must start with LoadScand, and give one dictionary for each scan.")
        return {**item, "scan": replace(item["scan"], study_date=day or item["scan"].study_date)}

    def preprocessed(self, image: object) -> Volume:
        return as_volume(self.load(image)["image"])

    @torch.inference_mode()
    def search(self, item: Item) -> Item:
        (marked,) = self.inferer(item["image"], self.network)
        return {**item, "pred": marked}

    @torch.inference_mode()
    def resume(self, item: Item) -> Item:
        """For a scan whose marks are known, or are not needed."""
        return {**item, "pred": self.inferer.unmarked(item["image"], self.network)}

    @torch.inference_mode()
    def finish(self, item: Item) -> Item:
        return applied(self.postprocessing, item)
