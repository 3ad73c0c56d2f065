"""What `evaluate.json` runs: any weights, scored on any prepared data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from monai.engines import Evaluator as MonaiEvaluator
from torch import nn

from data_prep.contact_sheet import Tile, draw_contact_sheet
from data_prep.errors import InputError, some
from data_prep.files import read_json_object, write_json
from data_prep.ownership import replacing
from data_prep.training_set.cases import Case, load_cases
from nodule_cad import options
from nodule_cad.detection.pipeline import ANATOMY, NEEDS
from nodule_cad.engines.chain import Chain, Item
from nodule_cad.engines.engine import attach_handlers
from nodule_cad.engines.inferer import PipelineInferer
from nodule_cad.scoring.detection import detection_figures, froc_of
from nodule_cad.scoring.froc import describe
from nodule_cad.scoring.overlap import overlap_figures
from nodule_cad.scoring.plots import plot_froc, plot_precision_recall
from nodule_cad.scoring.trials import Trial, trials_of
from nodule_cad.store.networks import load_trained, own_part, weights_file
from nodule_cad.store.trained_on import TrainedOn
from nodule_cad.writers.tables import write_marks

SHEET_TILES = 48
FIGURES = "metrics.json"
_FILES = (FIGURES, "candidates.csv", "froc.png", "precision_recall.png", "misses.png", "false_positives.png")


class Evaluator(MonaiEvaluator):
    """Refuses patients whom any of the networks in use was trained on, unless the split asked for is `train`.

    Each iteration is one case, and its output is `[{"trial": Trial}]`.
    """

    def __init__(
        self,
        *,
        network: nn.Module,
        preprocessing: Callable[[Item], Item],
        inferer: PipelineInferer,
        postprocessing: Callable[[Item], Item],
        weights: object,
        dataset_dir: object,
        output_dir: object,
        split: str,
        fold: int | None,
        seed: int,
        val_handlers: Sequence[Any] = (),
    ) -> None:
        super().__init__(inferer.device, [], decollate=False)
        self.network, self.inferer, self.chain = (
            network,
            inferer,
            Chain(preprocessing, inferer, network, postprocessing),
        )
        self.weights, self.dataset_dir, self.output_dir = weights, dataset_dir, output_dir
        self.split, self.fold, self.seed = split, fold, seed
        attach_handlers(self, val_handlers)

    def run_job(self) -> None:
        figures = self.run()
        if "froc" in figures:
            print(describe(figures["froc"]))
        if composite := figures.get("composite"):
            print(f"Composite CPM {composite['composite_cpm']:.3f} on {composite['crops']} crops and the scans")
        if refused := figures.get("refused"):
            print(f"Refused, with their nodules counted as missed: {some(refused)}")
        if figures["per_voxel"]["masks"]:
            print("Mean Dice {mean_dice:.3f} over {masks} masks, against {reference}".format_map(figures["per_voxel"]))
        print(f"All figures are in {Path(str(self.output_dir)) / FIGURES}")

    def run(self) -> dict[str, Any]:
        fold = None if self.fold is None else options.whole_number("fold", self.fold, minimum=0)
        data = options.path("dataset_dir", self.dataset_dir)
        cases = load_cases(data, self.split, fold)
        if not cases:
            raise InputError(f"{self.dataset_dir} has no case in the split {self.split}. Set split to another, or all.")
        if self.inferer.mode == "lobes" and not (cases := [case for case in cases if case.has_lobes]):
            raise InputError(f"{data} has no lobes in the split {self.split}. Prepare it with --lobe-masks.")
        trained_on = self._load()
        if self.split != "train":
            trained_on.refuse_seen(cases, related=load_cases(data))
        with replacing(options.path("output_dir", self.output_dir), "evaluate", _FILES, is_earlier_result) as output:
            return self._figures(cases, output)

    def _figures(self, cases: Sequence[Case], output: Path) -> dict[str, Any]:
        pipeline = self.chain.pipeline
        figures: dict[str, Any] = {"mode": pipeline.mode, "split": self.split, "weights": pipeline.weights}
        if pipeline.mode not in ANATOMY:
            trials = self._trials(cases)
            threshold = 0.5 if pipeline.threshold is None else pipeline.threshold
            figures |= detection_figures(trials, threshold)
            write_marks(
                output / "candidates.csv", {c.id: t.marks for c, t in zip(cases, trials, strict=True) if not c.is_crop}
            )
            _draw_errors(cases, trials, threshold, output)
            if froc := froc_of(trials):
                plot_froc(froc, output / "froc.png")
        figures["per_voxel"] = overlap_figures(pipeline, self.chain.preprocessed, cases)
        curve = figures.get("per_candidate", figures["per_voxel"])["precision_recall"]
        plot_precision_recall(curve["precision"], curve["recall"], curve["area"], output / "precision_recall.png")
        write_json(output / FIGURES, figures)
        return figures

    def _trials(self, cases: Sequence[Case]) -> list[Trial]:
        self.data_loader, self.state.epoch_length = trials_of(self.chain, cases, self.seed), len(cases)
        self._done: list[Trial] = []
        super().run()
        return self._done

    def _iteration(self, engine: Any, trial: Trial) -> list[Item]:
        self._done.append(trial)
        return [{"trial": trial}]

    def _load(self) -> TrainedOn:
        root = self.inferer.root
        own = load_trained(self.network, root, self.weights)
        if own_part(root) is None:
            return own
        others = [part for part in NEEDS[self.inferer.mode] if part != own_part(root)]
        return TrainedOn.union([own, TrainedOn.read(weights_file(part, root)[0].parent for part in others)])


def is_earlier_result(path: Path) -> bool:
    """Whether a file lies beside the figures of an evaluation or a cross-validation."""
    figures = read_json_object(path.with_name(FIGURES)).keys()
    return {"mode", "split", "per_voxel"} <= figures or {"folds", "cpm", "cpm_interval"} <= figures


def _draw_errors(cases: Sequence[Case], trials: Sequence[Trial], threshold: float, output: Path) -> None:
    pairs = list(zip(cases, trials, strict=True))
    misses = [
        (max(hit, 0), c, n) for c, t in pairs for n, hit in zip(t.nodules, t.score.hits, strict=True) if hit < threshold
    ]
    false = [(mark.probability, case, mark) for case, trial in pairs for mark in trial.false()]
    sheets: dict[str, list[Any]] = {
        "misses.png": sorted(misses, key=lambda row: row[0]),
        "false_positives.png": sorted(false, key=lambda row: -row[0]),
    }
    for name, rows in sheets.items():
        tiles = [
            Tile(
                case.volume("image"),
                at.center_lps_mm,
                at.diameter_mm,
                f"{case.id[-34:]}\n{at.diameter_mm:.1f} mm, {p:.2f}",
            )
            for p, case, at in rows[:SHEET_TILES]
        ]
        draw_contact_sheet(tiles, output / name)
