"""The engine that runs a config's chain over many scans, a few at a time."""

from __future__ import annotations

import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Semaphore
from typing import Any
from uuid import uuid4

import torch
from monai.engines import Evaluator, IterationEvents
from torch import nn
from tqdm import tqdm

from data_prep.annotations.patients import Patients
from data_prep.errors import InputError, MissingImagesError
from data_prep.grouping import group_by
from data_prep.ownership import locked
from data_prep.reading.discovery import Inventory, discover, find_one
from data_prep.reading.sources import Source, short_hash
from nodule_cad import options
from nodule_cad.devices import rank, world_size
from nodule_cad.engines.chain import Chain, Item
from nodule_cad.engines.cohort import Cohort, in_order
from nodule_cad.engines.engine import attach_handlers
from nodule_cad.engines.inferer import PipelineInferer
from nodule_cad.engines.opened import Searcher
from nodule_cad.engines.patient_job import PatientJob
from nodule_cad.engines.planning import PER_SCAN_OPTIONS, Plan, Request
from nodule_cad.engines.scan_job import ScanJob
from nodule_cad.ranks import from_all_ranks, on_first_rank, process_group
from nodule_cad.store.configs import as_stored, build, current_config, from_stored, spelt_out
from nodule_cad.store.layout import code_hash
from nodule_cad.store.register import Entry, Listing, name_of
from nodule_cad.store.results import Outcome
from nodule_cad.writers.overview import INDEX
from nodule_cad.writers.tables import TABLES

_GPU_THREADS = 3  # One scan is searched while the next is read and the last is written.
_AHEAD = 8  # Patients that may be finished before the handlers have seen an earlier one.


@dataclass(frozen=True)
class Scans:
    """A `dataset`: all under `path` (or a list of them), or the paths or `{"image": path}` items of `data`."""

    path: object
    transform: Callable[[Item], Item]
    data: Sequence[object] | None = None

    @property
    def roots(self) -> list[Path]:
        paths = self.path if isinstance(self.path, list | tuple) else [self.path]
        items = paths if self.data is None else self.data
        return [options.path("dataset_dir", item["image"] if isinstance(item, dict) else item) for item in items]


class BatchEvaluator(Evaluator):
    """A bundle's `evaluator`. One bad scan does not stop the rest, and a finished one is not done again.

    Each iteration is one scan. Its output is a list of one dictionary, as `PatientJob` gives it.
    """

    def __init__(
        self,
        *,
        dataset: Scans,
        network: nn.Module,
        inferer: PipelineInferer,
        postprocessing: Callable[[Item], Item],
        output_dir: object,
        outputs: object,
        val_handlers: Sequence[Any] = (),
        follow_up: object = False,
        header_ids: object = None,
        prior: object = None,
        scan_date: object = None,
        prior_date: object = None,
    ) -> None:
        super().__init__(inferer.device, [], decollate=False)
        self.dataset, self.chain = dataset, Chain(dataset.transform, inferer, network, postprocessing)
        self.pipeline, self.config = self.chain.pipeline, current_config()
        self.output = options.path("output_dir", output_dir)
        self.outputs = options.some_of("outputs", outputs, options.OUTPUTS)
        self.prior_path = None if prior is None else options.path("prior", prior)
        self.scan_date, self.prior_date = options.day("scan_date", scan_date), options.day("prior_date", prior_date)
        self.follow_up = options.flag("follow_up", follow_up)
        self.header_ids = None if header_ids is None else options.flag("header_ids", header_ids)
        self.cohort, self._has_handlers = Cohort(self.output), bool(val_handlers)
        attach_handlers(self, val_handlers)

    def run_job(self) -> str | None:
        """Prints a summary. Returns what went wrong, if anything did."""
        return self.summarize(self.run())

    def summarize(self, outcomes: Sequence[Outcome]) -> str | None:
        counts = Counter(outcome.status for outcome in outcomes)
        if not rank():
            found = sum(len(outcome.result.findings) for outcome in outcomes if outcome.result)
            statuses = [f"{counts[name]} {name}" for name in ("ok", "refused", "failed", "skipped") if counts[name]]
            findings = f" Findings: {found}." if self.pipeline.calibration else ""
            print(f"Scans: {', '.join(statuses)}.{findings} Results: {self.output}", flush=True)
        if bad := counts["refused"] + counts["failed"]:
            return f"{bad} of the scans were refused or failed. See {self.output / TABLES[0]}."
        return None if counts["ok"] else "No CT scan was found. See scans.csv for what was skipped."

    def run(
        self, inventory: Inventory | None = None, timeout_seconds: float = 0, superseded: Collection[str] = ()
    ) -> list[Outcome]:
        """Add the scans of the `dataset` to the output directory, and update every result there that is stale.

        Args:
            inventory: The scans to add instead of the `dataset`. It may be empty.
            timeout_seconds: How long to wait for another run to release the output directory.
            superseded: The ids of scans to remove from the output directory.

        Returns:
            The outcomes of the given scans, and of any other scan that failed. In a cohort, those of all scans of
            each patient that was updated.
        """
        with process_group(torch.device("cpu")), ExitStack() as held:
            on_first_rank(lambda: self._open_output(held, timeout_seconds))
            listing, roots = self._listing(), self.dataset.roots if inventory is None else []
            inventory, prior = inventory or discover(*roots, exclude=[self.output]), self._load_prior()
            inventory = replace(inventory, sources=self._apart_from(prior, inventory.sources))
            patients = Patients(path) if (path := self.patients_path) else None
            config = as_stored(self.config, self.chain.inferer.root)
            request = Request(
                inventory=inventory,
                roots=roots,
                superseded=superseded,
                listing=listing,
                patients=patients,
                has_explicit_table=self.config.get("patients") is not None,
                covers_pacs=not roots,
                config=config,
                code_hash=code_hash(),
                options_hash=self._hash_options(ignored=() if listing.is_cohort else PER_SCAN_OPTIONS),
            )
            plan = self.cohort.make_plan(request)
            on_first_rank(lambda: self._begin(plan, patients))
            groups = group_by(plan.groups[rank() :: world_size()], lambda group: group[0].config)
            self._run_own(groups.pop(name_of(config), []), prior, listing.is_cohort)
            for config_name, config_groups in groups.items():
                self._done += self._run_with_stored_config(config_name, config_groups)
            outcomes = in_order(from_all_ranks(self._done), listing.is_cohort)
            on_first_rank(lambda: self.cohort.write_overview(outcomes))
        if not listing.is_cohort:
            outcomes = [each for each in outcomes if each.seriesuid in plan.given_ids or each.status == "failed"]
        return outcomes + [Outcome(item.id, str(item.path), "skipped", item.reason) for item in inventory.skipped]

    def job(self, is_cohort: bool, prior: Item | None = None, searches: int = 1) -> PatientJob:
        """`searches` is how many may search at once."""
        search_settings, cohort = self._search_settings(), self.cohort
        scan_job = ScanJob(
            searcher=Searcher(
                chain=self.chain, register=cohort.register, settings=search_settings, searches=Semaphore(searches)
            ),
            folder=cohort.folder,
            outputs=self.outputs,
            settings=self._settings(search_settings),
            prior=prior or self._load_prior(),
        )
        return PatientJob(cohort=cohort, scan_job=scan_job, is_cohort=is_cohort, keeps_maps=self._keeps_maps(is_cohort))

    @property
    def choices(self) -> str:
        """A hash of the options and the weights, without the code and the patients table."""
        return self._hash_options(ignored=())

    @property
    def patients_path(self) -> Path | None:
        """The patients table in force: that of the config, or else the one that the output directory last had."""
        path = self.config.get("patients")
        return self.cohort.patients_path if path is None else options.path("patients", path)

    def _hash_options(self, ignored: Collection[str]) -> str:
        """`follow_up` and `header_ids` are left out, because the output directory remembers them."""
        pipeline, config = self.pipeline, as_stored(self.config, self.chain.inferer.root)
        values = {name: value for name, value in config.items() if name not in (*ignored, "follow_up", "header_ids")}
        return short_hash(name_of(values), pipeline.weights, pipeline.calibration, pipeline.outline_calibration)

    def _open_output(self, held: ExitStack, timeout_seconds: float) -> None:
        held.enter_context(locked(self.output, timeout_seconds))
        self.cohort.recover()
        self.cohort.register.key  # noqa: B018  # It must exist before the other ranks read it.

    def _keeps_maps(self, is_cohort: bool) -> bool:
        """A patient's label maps would pile up in memory, so only handlers get them."""
        return not is_cohort or self._has_handlers

    def _begin(self, plan: Plan, patients: Patients | None) -> None:
        self.cohort.begin(plan, self.outputs)
        if patients:
            patients.report_unmatched_rows()
        for notice in plan.notices:
            print(notice, file=sys.stderr, flush=True)

    def _run_with_stored_config(self, config_name: str, groups: list[list[Entry]]) -> list[Outcome]:
        """Update scans of earlier runs that have other per-scan options, or another bundle. Handlers are not called."""
        try:
            config = from_stored(self.cohort.register.kept("configs", config_name), self.output)
            is_same_bundle = config["bundle_root"] == Path(os.path.abspath(self.chain.inferer.root))
            evaluator = build(config, "evaluator", ready={"network": self.chain.network} if is_same_bundle else {})
            evaluator.cohort = self.cohort
            job = evaluator.job(is_cohort=False)
        except InputError as error:  # As when their prior was deleted.
            job, cause = self.job(is_cohort=False), MissingImagesError(str(error))
            return [item["outcome"] for group in groups for item in job.abort(group, cause)]
        return [item["outcome"] for group in groups for item in job(group)]

    def _run_own(self, groups: list[list[Entry]], prior: Item | None, is_cohort: bool) -> None:
        self._done: list[Outcome] = []
        if count := sum(map(len, groups)):
            self._bar = tqdm(total=count, unit="scan", disable=rank() > 0)
            with self._bar, closing(self._finished(groups, prior, is_cohort)) as self.data_loader:
                self.state.epoch_length = count
                super().run()

    def _iteration(self, engine: Any, item: Item) -> list[Item]:
        self.state.output = [item]
        self._done.append(outcome := item["outcome"])
        if outcome.message and outcome.status != "skipped":
            tqdm.write(f"{outcome.source}: {outcome.status}: {outcome.message}", file=sys.stderr)
        self._bar.update()
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _finished(self, groups: list[list[Entry]], prior: Item | None, is_cohort: bool) -> Generator[Item, None, None]:
        """On a processor, two scans are searched at once with half the threads each, as much of a search uses one."""
        threads, on_cpu = torch.get_num_threads(), self.pipeline.device.type == "cpu"
        searches = 2 if on_cpu and threads > 1 and len(groups) > 1 else 1
        job, workers = self.job(is_cohort, prior, searches), searches if on_cpu else _GPU_THREADS
        pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // searches,))
        try:
            waiting: deque[Future[list[Item]]] = deque()
            for group in groups:
                waiting.append(pool.submit(job, group))
                if len(waiting) > _AHEAD:
                    yield from waiting.popleft().result()
            while waiting:
                yield from waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)

    def _load_prior(self) -> Item | None:
        return None if self.prior_path is None else self.chain.load(self.prior_path, self.prior_date)

    def _apart_from(self, prior: Item | None, sources: list[Source]) -> list[Source]:
        """The scans to search. A tree may hold the prior too."""
        if prior is None or len(sources) == 1:
            return sources
        fingerprint = self._prior_fingerprint()
        sources = [source for source in sources if source.refusal or source.fingerprint() != fingerprint]
        if len(sources) > 1 and (self.scan_date or not prior["scan"].patient_id):
            raise InputError(f"There are {len(sources)} scans, but one prior or scan_date. Give one scan at a time.")
        return sources

    def _prior_fingerprint(self) -> str | None:
        return None if self.prior_path is None else find_one(self.prior_path).fingerprint()

    def _search_settings(self) -> str:
        """A fingerprint of all besides a scan that shapes its marks. Without a config, nothing is reused."""
        pipeline, others = self.pipeline, self.chain.inferer.other_configs().values()
        items = ("dataset::transform", "inferer::runtime", "inferer::_target_")
        steps = [spelt_out(self.config, item, ["bundle_root"]) for item in items] if self.config else uuid4()
        ranges = getattr(pipeline.runtime, "ranges", None)
        own_steps = [spelt_out(config, "preprocessing") for config in others]
        networks = (pipeline.weights, pipeline.stages, pipeline.fusion, pipeline.device.type, pipeline.dtype, ranges)
        return short_hash(
            steps, own_steps, networks, pipeline.mode, pipeline.search_region, pipeline.calibration, code_hash()
        )

    def _settings(self, search_settings: str) -> str:
        """The same for its result. What the table of patients says counts for each scan apart."""
        steps = spelt_out(self.config, "evaluator::postprocessing", ignoring=["patients"]) if self.config else None
        measuring = (self.pipeline.outline_calibration, self.pipeline.threshold)
        return short_hash(search_settings, steps, measuring, self._prior_fingerprint(), self.prior_date)

    def _listing(self) -> Listing:
        """A folder that holds a cohort stays one, and goes on naming its patients in the same way."""
        earlier = self.cohort.register.listing
        is_cohort = self.follow_up or earlier.is_cohort
        if is_cohort and (self.prior_path or self.scan_date):
            raise InputError("A cohort takes no prior or scan_date. Give dates and patients in the patients table.")
        if is_cohort and not self.pipeline.calibration:
            raise InputError(f"{self.output} holds a cohort, and this bundle finds no nodules. Choose another folder.")
        header_ids = earlier.is_cohort and earlier.header_ids if self.header_ids is None else self.header_ids
        # scans.csv always; the other two only from a bundle that gets that far.
        count = {"lungs": 1, "lobes": 1, "candidates": 2}.get(self.pipeline.mode, 3) if "tables" in self.outputs else 1
        files = (*TABLES[:count], *([INDEX] if "report" in self.outputs else []))
        table = self.config.get("patients")
        patients_path = earlier.patients_path if table is None else os.path.abspath(options.path("patients", table))
        return Listing(is_cohort=is_cohort, header_ids=header_ids, files=files, patients_path=patients_path)
