"""An endless, repeatable supply of patches from one split."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from monai.transforms import Compose, Randomizable
from torch.utils.data import DataLoader, Dataset

from data_prep.sampling.draft import Sampler
from data_prep.sampling.hard_places import HardPlaces
from data_prep.sampling.patch import Patch
from data_prep.sampling.stock import Stock
from data_prep.training_set.cases import Case, load_cases
from data_prep.training_set.jobs import job_for_item
from data_prep.training_set.prepare import prepare_jobs
from nodule_cad import options
from nodule_cad.devices import rank
from nodule_cad.engines.loading import applied


class PatchDataset(Dataset):
    """An index is a tuple of whole numbers, which seeds the `sampler` and every step of `transform`.

    The cases are those of `split` in `dataset_dir`. MONAI Label sets `data` instead, a list of whole volumes with
    labels or boxes, which are prepared under `output_dir`. Such labels show nodules, unless `labels_are_lungs` or
    `labels_are_lobes`. Each place is shown in `views` patches in a row, which differ in their scanner and their warp.
    """

    def __init__(
        self,
        *,
        dataset_dir: object,
        output_dir: object,
        split: str,
        sampler: Sampler,
        transform: Compose,
        data: Sequence[dict] | None = None,
        fold: int | None = None,
        hard_places: int = 0,
        labels_are_lungs: bool = False,
        labels_are_lobes: bool = False,
        views: int = 1,
    ) -> None:
        self.dataset_dir, self.output_dir, self.split, self.fold = dataset_dir, output_dir, split, fold
        self.sampler, self.transform, self.data, self.labels_are_lungs = sampler, transform, data, labels_are_lungs
        self.labels_are_lobes = labels_are_lobes
        self.hard = HardPlaces(hard_places)
        self.views = options.whole_number("views", views)

    @cached_property
    def stock(self) -> Stock:
        return Stock(self._cases(), self.hard)

    def __getitem__(self, index: tuple[int, ...]) -> Patch:
        if any(isinstance(step, Randomizable) for step in self.transform.transforms):
            self.transform.set_random_state(int(np.random.SeedSequence(index).generate_state(1)[0]))
        *run, number = index
        view = number % self.views
        draft = self.sampler.draw(self.stock, np.random.default_rng((*run, number - view)))
        if view:
            draft.own_rng = np.random.default_rng(index)
        return Patch.of(applied(self.transform, {"draft": draft}))

    def batches(self, steps: int, batch_size: int, workers: int, *seed: int) -> DataLoader:
        """Lists of patches. Each rank gets others."""
        indices = [(*seed, rank(), index) for index in range(steps * batch_size)]
        return DataLoader(self, batch_size, sampler=indices, num_workers=workers, collate_fn=list)

    def _cases(self) -> list[Case]:
        if self.data is None and self.dataset_dir is None and self.split != "train":
            return []
        if self.data is None:
            fold = None if self.fold is None else options.whole_number("fold", self.fold, minimum=0)
            return load_cases(options.path("dataset_dir", self.dataset_dir), self.split, fold)
        jobs = [job_for_item(item, Path()) for item in self.data]
        jobs = [replace(job, patient=job.seriesuid, split=self.split) for job in jobs]
        if self.labels_are_lungs:
            jobs = [replace(job, labels=None, lung_mask=job.labels) for job in jobs]
        if self.labels_are_lobes:
            jobs = [replace(job, labels=None, lobe_mask=job.labels) for job in jobs]
        folder = options.path("output_dir", self.output_dir) / "prepared" / self.split
        return prepare_jobs(jobs, folder, workers=1) if jobs else []
