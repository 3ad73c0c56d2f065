"""The Python interface. It builds the pipeline bundle's own config, as every other way in does."""

from __future__ import annotations

import os
from collections.abc import Sequence
from datetime import date
from typing import Any

from data_prep.errors import InputError
from nodule_cad import options
from nodule_cad.clinical.examined import Examined
from nodule_cad.engines.batch import BatchEvaluator
from nodule_cad.engines.chain import Chain, pipeline_config
from nodule_cad.store.configs import as_config_path, build, check_names
from nodule_cad.store.results import Outcome, Result

PathLike = str | os.PathLike[str]
ScanLike = Any  # A path, a MetaTensor or an ITK image. ITK has no one class for its images.


class Detector:
    """Loads the networks once, for any number of scans.

    `bundles` is a folder of bundles other than the shipped. `overlays` are JSON or YAML files to lay over the
    pipeline's config. `patients` is a CSV of what is known of them. An option that is not given is as the config
    has it.
    """

    def __init__(
        self,
        *,
        mode: str | None = None,
        search_region: str | None = None,
        threshold: float | None = None,
        guideline: str | None = None,
        patients: PathLike | None = None,
        device: str | None = None,
        precision: str | None = None,
        int8: bool | None = None,
        bundles: PathLike | None = None,
        overlays: Sequence[PathLike] = (),
    ) -> None:
        given: dict[str, object] = {"mode": mode, "search_region": search_region, "threshold": threshold}
        given |= {"device": device, "precision": precision, "int8": int8, "guideline": guideline}
        given["patients"] = None if patients is None else options.path("patients", patients).absolute()
        folder = None if bundles is None else options.path("bundles", bundles)
        files = [options.path("overlays", overlay).absolute() for overlay in overlays]
        self._config = pipeline_config(folder, files, **{name: v for name, v in given.items() if v is not None})
        check_names(self._config, pipeline_config(folder), self._config)
        self.chain = Chain.of(self._config)
        self.pipeline = self.chain.pipeline

    def detect(
        self,
        scan: ScanLike,
        *,
        prior: ScanLike | None = None,
        scan_date: date | str | None = None,
        prior_date: date | str | None = None,
    ) -> Result:
        """The findings in a path, a `MetaTensor` or an ITK image. Nothing is written. A refusal is an `InputError`."""
        return self.examine(scan, prior=prior, scan_date=scan_date, prior_date=prior_date).result

    def examine(
        self,
        scan: ScanLike,
        *,
        prior: ScanLike | None = None,
        scan_date: date | str | None = None,
        prior_date: date | str | None = None,
    ) -> Examined:
        """As `detect`, with the scan's voxels and the masks."""
        days = {"scan_date": options.day("scan_date", scan_date), "prior_date": options.day("prior_date", prior_date)}
        try:
            return self.chain.examine(scan, prior, **days)
        except InputError as error:
            names = [str(one) if isinstance(one, str | os.PathLike) else "The image" for one in (scan, prior)]
            if str(error).startswith(tuple(names)):
                raise
            raise InputError(f"{names[0]}: {error}") from error

    def run(
        self,
        scans: PathLike | Sequence[PathLike],
        output_dir: PathLike,
        *,
        outputs: str | Sequence[str] | None = None,
        follow_up: bool | None = None,
        header_ids: bool | None = None,
        prior: PathLike | None = None,
        scan_date: date | str | None = None,
        prior_date: date | str | None = None,
    ) -> list[Outcome]:
        """Add every scan under `scans` to `output_dir`, and update its stale results. A refusal is an outcome."""
        cohort = {"follow_up": follow_up, "header_ids": header_ids}
        pair = {"prior": prior, "scan_date": scan_date, "prior_date": prior_date}
        return self.evaluator(scans, output_dir, outputs=outputs, **cohort, **pair).run()

    def evaluator(
        self, scans: PathLike | Sequence[PathLike], output_dir: PathLike, **settings: object
    ) -> BatchEvaluator:
        """The config's engine, about the networks that are already loaded."""
        listed = scans if isinstance(scans, list | tuple) else [scans]
        given: dict[str, object] = {"dataset_dir": [options.path("scans", path) for path in listed]}
        given |= {"output_dir": options.path("output_dir", output_dir)}
        given |= {name: as_config_path(value) for name, value in settings.items() if value is not None}
        loaded = {"network": self.chain.network, "inferer": self.chain.inferer}
        return build({**self._config, **given}, "evaluator", ready=loaded)


def detect(scan: ScanLike) -> Result:
    """The findings in one scan, with the default settings."""
    return Detector().detect(scan)
