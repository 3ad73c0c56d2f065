"""Inference and training on CUDA: a simulated GPU for `make test-device`, and a real one wherever there is one."""

from dataclasses import replace
from datetime import date
from types import SimpleNamespace

import pytest
import torch
from simulated_cuda import CudaRuleError, simulated_cuda
from support import BRIEF, BUNDLES, as_scan, contents, nearest, read_json, run_bundle, slices_of, write_series

from custom_nets import SegmentationLoss
from custom_nets.joint3d import roi_pool
from data_prep.phantom import breathed
from nodule_cad import Detector
from nodule_cad.cli import main
from nodule_cad.store.layout import BUNDLES as NAMES
from nodule_cad.store.layout import PARTS, PIPELINE
from nodule_cad.store.weights import read_weights

NOT_OVERLAYS = ("inference.json", "train.json", "evaluate.json", "metadata.json")
TRAININGS = [
    (name, overlay)
    for name in NAMES
    for overlay in (None, *sorted(path.name for path in (BUNDLES / name / "configs").glob("*.json")))
    if overlay not in NOT_OVERLAYS
]
REAL = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.fixture(params=[pytest.param("simulated", marks=pytest.mark.device), pytest.param("real", marks=REAL)])
def gpu(request):
    if request.param == "real":
        yield
    else:
        with simulated_cuda() as simulation:
            yield
        assert "conv2d" in simulation.operators or "conv3d" in simulation.operators


def assert_same_findings(found, expected):
    assert len(found) == len(expected)
    for finding in expected:
        other = nearest(found, finding.center_lps_mm)
        assert (*other.center_lps_mm, other.diameter_mm) == pytest.approx(
            (*finding.center_lps_mm, finding.diameter_mm), abs=0.5
        )


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_batch_gives_the_processors_findings_and_every_output(precision, phantom, phantom_result, gpu, tmp_path):
    series = write_series(slices_of(phantom, SeriesInstanceUID="1.2.3"), tmp_path / "in")
    (outcome,) = Detector(device="cuda", precision=precision).run(series, out := tmp_path / "out")
    assert outcome.status == "ok", (out / ".nodule-cad" / "errors.log").read_text()
    assert_same_findings(outcome.result.findings, phantom_result.findings)
    assert len(contents(out / "1.2.3")) == 8


@pytest.mark.device
def test_a_search_waits_for_the_gpu_ten_times_at_most(phantom):
    with simulated_cuda() as simulation:
        detector = Detector(device="cuda", precision="fp32")
        assert detector.pipeline.weights  # Hashing them is no part of a search.
        simulation.transfers.clear()
        examined = detector.examine(as_scan(phantom))
        assert len(examined.result.findings) == 3 and examined.lobe_mask().any()
    assert 0 < len(simulation.transfers) <= 10, simulation.transfers


def test_follow_up_of_a_tilted_scan(phantom, gpu):
    sheared = phantom.grid.kji_to_lps.copy()
    sheared[1, 0] = 0.1
    prior = breathed(replace(phantom, grid=replace(phantom.grid, kji_to_lps=sheared)))
    now, before = as_scan(phantom, study_date=date(2024, 1, 1)), as_scan(prior, study_date=date(2023, 1, 1))
    result = Detector(device="cuda").detect(now, prior=before)
    assert [finding.change.status for finding in result.findings] == ["stable"] * 3


@pytest.mark.parametrize("part", PARTS)
def test_each_bundle_searches_and_evaluates(part, phantom_file, prepared, gpu, tmp_path):
    own = {"stage::hand_over": "map"} if part == "determiner" else {}
    run_bundle(
        PARTS[part], "inference.json", dataset_dir=phantom_file, output_dir=tmp_path / "out", device="cuda", **own
    )
    run_bundle(PARTS[part], "evaluate.json", dataset_dir=prepared, output_dir=tmp_path, device="cuda", fold=0)
    assert read_json(tmp_path / "metrics.json")["per_voxel"]["dice"] > 0.6


def train(name, overlay, prepared, vgg_file, folder, **more):
    """Two epochs, so that the 3D detector's second stage trains too."""
    settings = {**BRIEF, "epochs": 2, "steps_per_epoch": 1, "workers": 0, "device": "cuda"}
    if name == PARTS["lobes"]:
        settings["warp::shape"] = [48, 48, 32]
    elif name != PARTS["detector"]:
        settings["vgg_weights"] = vgg_file
    if overlay == "paper.json":
        settings["sampler::shape"] = [48] * 3 if name == PARTS["detector"] else [1, 32, 32]
    elif name == PIPELINE:
        settings["sampler::shape"] = [4, 64, 64]
    if overlay and overlay.startswith("dense"):
        settings["from_scratch"] = True
    if name == PARTS["determiner"]:
        settings["train::trainer::first_hard_places::max_scans"] = 0 if overlay else 1
    configs = filter(None, ("train.json", overlay))
    run_bundle(name, *configs, dataset_dir=prepared, output_dir=folder, **{**settings, **more})


@pytest.mark.parametrize(("name", "overlay"), TRAININGS)
def test_every_training_config_takes_its_steps(name, overlay, prepared, vgg_file, gpu, tmp_path):
    train(name, overlay, prepared, vgg_file, tmp_path)
    assert torch.load(tmp_path / "checkpoint.pt", map_location="cpu", weights_only=True)["epoch"] == 2
    assert (sum(map(torch.numel, read_weights(tmp_path / "model.pt").values())) > 9e6) == (overlay == "paper.json")


@pytest.mark.parametrize("precision", ["fp16", "auto"])
def test_a_run_resumes_with_workers(precision, prepared, vgg_file, gpu, tmp_path):
    for epochs in (1, 2):
        settings = {"epochs": epochs, "precision": precision, "workers": 1, "sampler::shape": [24] * 3}
        train(PARTS["detector"], None, prepared, vgg_file, tmp_path, **settings)
    assert torch.load(tmp_path / "checkpoint.pt", map_location="cpu", weights_only=True)["epoch"] == 2


@pytest.mark.slow
def test_a_user_checks_their_gpu_against_the_processor(gpu, capsys, monkeypatch):
    monkeypatch.setattr("nodule_cad.tools.check_device._SEARCHES", 2)
    assert main(["check-device"]) == 0
    printed = capsys.readouterr().out
    assert "The findings agree: 3 on cuda:0, 3 on" in printed and printed.count("A training step") == 6


@pytest.mark.device
def test_the_simulation_catches_pooling_that_has_no_backward_pass_in_bf16(prepared, vgg_file, tmp_path, monkeypatch):
    def in_bf16(cells, table, mode):
        return torch.nn.functional.embedding_bag(cells, table.bfloat16(), mode=mode)

    monkeypatch.setattr(roi_pool, "F", SimpleNamespace(embedding_bag=in_bf16))
    with simulated_cuda(), pytest.raises(CudaRuleError, match=r"no backward pass of embedding_bag for torch\.bfloat16"):
        train(PARTS["detector"], None, prepared, vgg_file, tmp_path)


@pytest.mark.device
def test_the_simulation_catches_a_vgg_that_stays_on_the_processor(prepared, vgg_file, tmp_path, monkeypatch):
    monkeypatch.setattr(SegmentationLoss, "to", lambda loss, _: loss)
    with simulated_cuda(), pytest.raises(CudaRuleError, match="conv2d is given tensors on both"):
        train(PARTS["lung"], "paper.json", prepared, vgg_file, tmp_path)


@pytest.mark.device
@pytest.mark.parametrize(
    "mistake",
    [
        lambda gpu, cpu: gpu.numpy(),
        lambda gpu, cpu: gpu[1:] + cpu[1:],
        lambda gpu, cpu: cpu[gpu > 0],
        lambda gpu, cpu: torch.cat([gpu * 2, cpu]),
        lambda gpu, cpu: torch.cdist(gpu.bfloat16()[None], gpu.bfloat16()[None].cpu()),
        lambda gpu, cpu: gpu.long()[None] @ gpu.long()[:, None],
    ],
)
def test_the_simulation_refuses_what_cuda_refuses(mistake):
    with simulated_cuda(), pytest.raises(CudaRuleError):
        mistake(torch.ones(3, device="cuda"), torch.ones(3))
