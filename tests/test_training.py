"""From a miniature LUNA16 folder through prepare, train, evaluate and adopt."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import BRIEF, BUNDLES, around_nodule, read_json, run_bundle, torchrun

from data_prep.geometry import equivalent_diameter_mm
from data_prep.phantom import NODULES, made_up_lobes
from data_prep.training_set.cases import load_cases
from nodule_cad import Detector, InputError
from nodule_cad.cli import main
from nodule_cad.detection.marks import Mark
from nodule_cad.engines.training.patches import Batch
from nodule_cad.engines.training.trainer import Trainer
from nodule_cad.store.configs import build, read_config
from nodule_cad.store.layout import BUNDLES as NAMES
from nodule_cad.store.layout import CALIBRATION, CASCADE, PARTS, PIPELINE, WEIGHTS
from nodule_cad.store.networks import build_part
from nodule_cad.store.weights import part_of, read_weights
from nodule_cad.tools import cross_validation

DETECTOR = PARTS["detector"]


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def test_the_luna16_layout_is_understood(prepared):
    found = [(case.id, case.fold, len(case.nodules), len(case.excluded)) for case in load_cases(prepared)]
    assert found == [("a", 0, 3, 1), ("b", 0, 3, 0), ("c", 1, 0, 0), ("d", 1, 3, 0)]


@pytest.mark.parametrize("name", NAMES)
def test_each_bundle_fine_tunes_and_evaluates(name, prepared, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in BUNDLES.rglob("*")}
    run_bundle(name, "train.json", dataset_dir=prepared, output_dir=tmp_path / "run", **BRIEF)
    assert {"a", "c", "LIDC-IDRI-0001"} <= set((tmp_path / "run" / "trained_on.txt").read_text().split())
    run_bundle(
        name, "evaluate.json", dataset_dir=prepared, output_dir=tmp_path, weights=tmp_path / "run" / "model.pt", fold=0
    )
    figures = read_json(tmp_path / "metrics.json")
    assert figures["per_voxel"]["dice"] > 0.6 and figures["per_voxel"]["precision_recall"]["area"] > 0.6
    anatomy = {PARTS["lung"]: 1, PARTS["lobes"]: 5}
    assert figures["per_voxel"]["masks"] == anatomy.get(name, 2)  # Not the nodule that is only a sphere.
    if name not in anatomy:
        assert figures["froc"]["true_positives"] == 3 and figures["per_candidate"]["sensitivity"] == 1
        assert all((tmp_path / picture).is_file() for picture in ("froc.png", "misses.png", "false_positives.png"))
    assert before == {path: path.stat().st_mtime_ns for path in BUNDLES.rglob("*")}


def test_adopting_the_cascade_hands_each_bundle_its_weights(prepared, phantom_file, tmp_path):
    run_bundle(PIPELINE, "train.json", dataset_dir=prepared, output_dir=tmp_path / "run", **BRIEF)
    assert main(["adopt", str(tmp_path / "run"), "--into", str(tmp_path / "ours")]) == 0
    trained = read_weights(tmp_path / "run" / "model.pt")
    for part, name in PARTS.items():
        adopted = read_weights(tmp_path / "ours" / name / WEIGHTS)
        assert same(adopted, read_weights(BUNDLES / name / WEIGHTS)) == (part not in CASCADE)
        assert part not in CASCADE or same(adopted, part_of(trained, part))
    result = Detector(bundles=tmp_path / "ours").detect(phantom_file)
    assert len(result.findings) == 3
    # Two scans cannot better the shipped calibration, so it stays, and each result says that it is for other weights.
    assert read_json(tmp_path / "ours" / PIPELINE / CALIBRATION) == read_json(BUNDLES / PIPELINE / CALIBRATION)
    assert ["calibrated for other weights" in warning for warning in result.warnings] == [True]
    with pytest.raises(InputError, match="trained on the patients of 2 of these 4"):
        run_bundle(
            PIPELINE, "evaluate.json", root=tmp_path / "ours", dataset_dir=prepared, output_dir=tmp_path, split="all"
        )


LEARNING = {
    "lung": {"sampler::shape": [4, 128, 160], "batch_size": 2},
    "lobes": {"warp::shape": [96, 96, 64], "warp::bend_mm": 3, "batch_size": 1, "steps_per_epoch": 30},
    "candidate": {"sampler::shape": [12, 24, 24], "sampler::shares": {"nodule": 1}, "batch_size": 8},
    "determiner": {"sampler::shares": {"nodule": 3, "random": 1}, "batch_size": 8},
    "detector": {"sampler::shape": [32] * 3, "sampler::shares": {"nodule": 2, "random": 1}, "batch_size": 4},
}


def has_learnt(part, weights, phantom):
    """Whether the network, as its stage applies it, shows the phantom's lungs, its lobes or its largest nodule."""
    pipeline, place = Detector(precision="fp32").pipeline, NODULES[0].center_lps_mm
    network, _ = build_part(part, BUNDLES / PARTS[part])
    network.load_state_dict(read_weights(weights))
    ours = replace(pipeline, networks={**pipeline.networks, part: network})
    if part == "lung":
        with suppress(InputError):
            found, expected = (one.search(phantom).lungs.on(phantom.grid) > 0 for one in (ours, pipeline))
            return 2 * (found & expected).sum() / (found.sum() + expected.sum()) > 0.8
        return False
    if part == "lobes":
        search, expected = ours.search(phantom), made_up_lobes(phantom).numpy()
        found = ours.lobes(search).on(phantom.grid, search.lungs.on(phantom.grid))
        return np.mean(found[expected > 0] == expected[expected > 0]) > 0.75
    with torch.inference_mode():
        search = ours.search(around_nodule(phantom), whole=True)
        if part == "determiner":
            share = ours.outline(search, Mark(place, 11.0))
            return abs(equivalent_diameter_mm(int((share.data > 0.5).sum())) - 14) < 2
        return any(math.dist(mark.center_lps_mm, place) < 4 for mark in ours.proposals(search, part)[:1])


@pytest.mark.parametrize("learning_rate", [0.003, 0], ids=["learns", "with an optimiser that does nothing"])
@pytest.mark.parametrize("part", [pytest.param(p, marks=() if p == "lobes" else pytest.mark.slow) for p in PARTS])
def test_each_network_learns_from_scratch(part, learning_rate, prepared, phantom, tmp_path):
    settings = {"epochs": 1, "steps_per_epoch": 300 if learning_rate else 30, "validation_steps": 0, **LEARNING[part]}
    settings |= {"from_scratch": "true", "learning_rate": learning_rate, "train::trainer::first_hard_places": "$None"}
    run_bundle(PARTS[part], "train.json", dataset_dir=prepared, output_dir=tmp_path, **settings)
    assert has_learnt(part, tmp_path / "model.pt", phantom) == bool(learning_rate)
    assert (tmp_path / "trained_on.txt").read_text() == "a\nc\n"


def test_two_views_show_one_place_and_only_their_disagreement_costs(prepared, tmp_path):
    config = read_config(BUNDLES / DETECTOR, "train.json", "steady.json")
    dataset = build(config | {"dataset_dir": prepared, "output_dir": tmp_path}, "train::dataset")
    patches = [dataset[0, number] for number in range(4)]
    for first, second in (patches[:2], patches[2:]):
        places = [(patch.to_case @ [*patch.focus[:3].tolist(), 1])[:3] for patch in (first, second)]
        assert places[0] == pytest.approx(places[1], abs=0.01) and not torch.equal(first.image, second.image)
    batch, usable = Batch(patches, torch.device("cpu"), None, 0), torch.ones(4, dtype=torch.bool)
    assert batch.disagreement(torch.tensor([3.0, 3, -5, -5]), usable) == 0
    assert batch.disagreement(torch.tensor([3.0, -5, 3, -5]), usable) > 1


def test_a_second_ablation_is_not_taken_for_the_first(prepared, tmp_path, capsys):
    settings = {**BRIEF, "dataset_dir": prepared, "output_dir": tmp_path, "from_scratch": True, "validation_steps": 0}
    run_bundle(PIPELINE, "train.json", **settings)
    for overlay, changed in (("dense_candidate.json", "network_def"), ("loss_mse.json", "loss")):
        with pytest.raises(InputError, match=f"other settings .*{changed}"):
            run_bundle(PIPELINE, "train.json", overlay, **settings)
    with pytest.raises(InputError, match=r"other settings .*preprocessing"):
        run_bundle(PIPELINE, "train.json", **settings, **{"simulate_scanner::thickest_mm": 5})
    run_bundle(PIPELINE, "train.json", **settings)
    assert "nothing was trained" in capsys.readouterr().out


def test_a_resumed_run_ends_exactly_as_an_unbroken_one(prepared, tmp_path, monkeypatch):
    settings, iteration = {**BRIEF, "epochs": 3, "dataset_dir": prepared}, Trainer._iteration
    run_bundle(DETECTOR, "train.json", output_dir=tmp_path / "whole", **settings)

    def killed(self, engine, patches):
        if self.state.iteration == 6:
            raise KeyboardInterrupt
        return iteration(self, engine, patches)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_iteration", killed)
        run_bundle(DETECTOR, "train.json", output_dir=tmp_path / "broken", **settings)
    run_bundle(DETECTOR, "train.json", output_dir=tmp_path / "broken", **settings, workers=1)
    for file in ("model.pt", "last.pt"):
        assert same(read_weights(tmp_path / "whole" / file), read_weights(tmp_path / "broken" / file))
    with pytest.raises(InputError, match=r"other settings \(seed\)"):
        run_bundle(DETECTOR, "train.json", output_dir=tmp_path / "broken", **settings, seed=1)


def test_shipped_weights_are_never_overwritten(prepared):
    with pytest.raises(InputError, match="Choose another output_dir"):
        run_bundle(DETECTOR, "train.json", dataset_dir=prepared, output_dir=BUNDLES / DETECTOR / "models", **BRIEF)


TWO_RANKS = """
import os, sys, monai.bundle, torch
from nodule_cad.engines.training.trainer import Trainer
from nodule_cad.engines.training.patches import Batch
from nodule_cad.store.configs import build, read_config
root, data, out = sys.argv[1:]
rank, run = os.environ["RANK"], Trainer.run
Trainer.run = lambda self: (run(self), torch.save(self.network.state_dict(), f"{out}/rank{rank}.pt"))
monai.bundle.run(
    config_file=[f"{root}/configs/train.json", f"{root}/configs/multi_gpu_train.json"], dataset_dir=data,
    output_dir=out, epochs=2, steps_per_epoch=2, validation_steps=1, batch_size=2, device="cpu",
    **{"task::proposal_share": 0.5, "sampler::shares": {"random" if rank == "1" else "nodule": 1}},
)
"""


def test_two_ranks_end_equal_though_one_sees_no_nodule_and_the_phase_changes(prepared, tmp_path):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    torchrun(tmp_path / "train.py", BUNDLES / DETECTOR, prepared, tmp_path / "run")
    first, second = (read_weights(tmp_path / "run" / f"rank{rank}.pt") for rank in (0, 1))
    head = "false_positive_head.0.weight"
    assert same(first, second) and not torch.equal(first[head], read_weights(BUNDLES / DETECTOR / WEIGHTS)[head])


@pytest.mark.slow
def test_the_ten_fold_protocol_keeps_each_subset_out_of_its_own_training(prepared, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cross_validation, "EPOCHS", {"lung": 1, "detector": 1})
    command = ["cross-validate", str(prepared), "-o", str(tmp_path), "--steps-per-epoch", "1", "--bundles"]
    assert main([*command, str(BUNDLES)]) == 0
    figures = read_json(tmp_path / "metrics.json")
    assert (figures["folds"], figures["scans"], figures["true_positives"]) == ([0, 1], 4, 9)
    for fold, name in enumerate("ca"):
        assert set((tmp_path / f"fold{fold}" / "detector" / "trained_on.txt").read_text().split()) & set("abcd") == {
            name
        }
    assert main([*command, str(tmp_path / "fold0" / "bundles"), "--no-training"]) == 1
    assert "trained on the patients of 1 of these 4" in capsys.readouterr().err
