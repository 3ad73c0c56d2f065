"""What the networks before the determiner will show it in use."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch import nn
from tqdm import tqdm

from data_prep.sampling.hard_places import Place
from data_prep.sampling.stock import Stock
from data_prep.training_set.cases import Case
from nodule_cad.detection.marks import Mark
from nodule_cad.engines.chain import Chain
from nodule_cad.store.configs import read_config
from nodule_cad.store.networks import build_part, load_part, locate

_A_SCAN, _A_CROP = 150, 4


@dataclass(frozen=True, kw_only=True)
class UpstreamMistakes:
    """Runs the candidate network and the 3D detector of the neighbouring bundles over some of the training cases."""

    bundle_root: object
    device: object
    max_scans: int
    max_crops: int

    @torch.inference_mode()
    def __call__(self, stock: Stock) -> list[tuple[Place, float]]:
        config = read_config(locate(self.bundle_root), "inference.json")
        chain = Chain.of({**config, "inferer": {**config["inferer"], "mode": "fused", "device": self.device}})
        order = np.random.default_rng(0).permutation(len(stock.cases)).tolist()
        crops, scans = ([n for n in order if stock.cases[n].is_crop == wanted] for wanted in (True, False))
        mistaken = []
        for index in tqdm(scans[: self.max_scans] + crops[: self.max_crops], desc="candidates", unit="case"):
            case = stock.cases[index]
            search = chain.pipeline.search(chain.preprocessed(case.scan()), whole=case.is_crop)
            for part in ("candidate", "detector"):
                marks = chain.pipeline.proposals(search, part)[: _A_CROP if case.is_crop else _A_SCAN]
                for mark in (mark for mark in marks if _is_false(mark, case)):
                    k, j, i = case.grid.kji_from_lps(mark.center_lps_mm).tolist()
                    place = Place(index, round(mark.step_mm), k, j, i, float(mark.diameter_mm))
                    mistaken.append((place, float(expit(getattr(mark, part)))))
        return mistaken


def frozen_candidate(bundle_root: object, hand_over: str) -> nn.Module | None:
    """The neighbouring bundle's candidate network, if it is its map that the determiner is handed."""
    if hand_over != "map":
        return None
    root = locate(bundle_root)
    network, _ = build_part("candidate", root)
    load_part(network, "candidate", root)
    return network.eval().requires_grad_(False)


def _is_false(mark: Mark, case: Case) -> bool:
    return all(
        np.linalg.norm(np.subtract(mark.center_lps_mm, sphere.center_lps_mm)) > sphere.diameter_mm / 2 + 2
        for sphere in (*case.nodules, *case.excluded)
    )
