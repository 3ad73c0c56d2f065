"""NaN or infinity in a network's output, weights or calibration fails the scan instead of giving no findings."""

import json
import math
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from simulated_cuda import simulated_cuda
from support import BUNDLES, around_nodule, as_scan, read_json, rows, run_bundle, save

from custom_nets import int8
from data_prep.phantom import NODULES, chest_phantom
from nodule_cad import Detector, InputError
from nodule_cad.cli import main
from nodule_cad.scoring.trials import Trial
from nodule_cad.store.layout import CALIBRATION, PARTS, PIPELINE, RANGES, WEIGHTS
from nodule_cad.store.weights import read_weights, save_weights

NONFINITE_VALUES = (math.nan, math.inf, -math.inf)


@pytest.fixture(scope="module")
def crop(phantom):
    return around_nodule(phantom, reach_mm=14)


@pytest.fixture(scope="module")
def crop_detector():
    return Detector(search_region="whole")


@pytest.fixture
def bundle_directory(tmp_path):
    return shutil.copytree(BUNDLES, tmp_path / "bundles")


def inject_value(monkeypatch, pipeline, target, value, call_index=0):
    """Overwrite one element of one call's output. `target` is a network's name or a method of the detector."""
    is_head = target not in pipeline.loaded
    owner = pipeline.loaded["detector"].module if is_head else pipeline.loaded[target]
    function, outputs = getattr(owner, target if is_head else "run"), []

    def call_with_injection(*arguments):
        outputs.append(output := function(*arguments))
        tensor = output[0] if isinstance(output, tuple) else output
        if len(outputs) == call_index + 1:
            tensor[(0,) * tensor.ndim] = value
        return output

    if is_head:
        monkeypatch.setattr(owner, target, call_with_injection)
    else:
        monkeypatch.setitem(pipeline.loaded, target, replace(owner, run=call_with_injection))
    return outputs


@pytest.mark.parametrize("target", ["candidate", "detector", "score_anchors", "refine", "determiner"])
def test_nonfinite_value_in_any_forward_pass_raises(target, crop_detector, crop):
    with pytest.MonkeyPatch.context() as patch:
        outputs = inject_value(patch, crop_detector.pipeline, target, 0, call_index=-1)
        assert crop_detector.detect(as_scan(crop)).findings and outputs
    network_name = target if target in PARTS else "detector"
    for call_index in range(len(outputs)):
        with pytest.MonkeyPatch.context() as patch:
            inject_value(patch, crop_detector.pipeline, target, NONFINITE_VALUES[call_index % 3], call_index)
            with pytest.raises(InputError, match=f"the {network_name} network produced NaN"):
                crop_detector.detect(as_scan(crop))


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_nonfinite_lung_logit_raises(value, detector, phantom, monkeypatch):
    inject_value(monkeypatch, detector.pipeline, "lung", value)
    with pytest.raises(InputError, match="the lung network produced NaN"):
        detector.detect(as_scan(phantom))


def test_nonfinite_lobe_logit_raises(detector, monkeypatch):
    monkeypatch.setattr(type(detector.pipeline), "marks", lambda *_: [])
    inject_value(monkeypatch, detector.pipeline, "lobes", -math.inf)
    with pytest.raises(InputError, match="the lobes network"):
        detector.detect(as_scan(chest_phantom(NODULES, spacing_kji_mm=3)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.device)])
@pytest.mark.parametrize(("mode", "network_name"), [("cascade", "candidate"), ("joint3d", "detector")])
def test_nan_in_proposal_pass_raises_in_each_mode(mode, network_name, device, crop, monkeypatch):
    with simulated_cuda() if device == "cuda" else nullcontext():
        detector = Detector(search_region="whole", mode=mode, device=device, precision="fp32")
        inject_value(monkeypatch, detector.pipeline, network_name, math.nan)
        with pytest.raises(InputError, match=f"the {network_name} network"):
            detector.detect(as_scan(crop))


def test_fp16_overflow_fails_scan_in_cli_and_bundle(bundle_directory, crop, tmp_path):
    weights_path = bundle_directory / PARTS["detector"] / WEIGHTS
    state = read_weights(weights_path)
    save_weights({**state, "proposal_head.2.bias": torch.full_like(state["proposal_head.2.bias"], -1e5)}, weights_path)
    scan_path = save(crop, tmp_path / "crop.nii")
    arguments = ["--bundles", bundle_directory, "--search-region", "whole", "--precision", "fp16"]
    assert main(["detect", str(scan_path), "-o", str(tmp_path / "cli"), *map(str, arguments)]) != 0
    options = {"dataset_dir": scan_path, "search_region": "whole", "precision": "fp16"}
    with pytest.raises((InputError, SystemExit)):
        run_bundle(PIPELINE, "inference.json", root=bundle_directory, output_dir=tmp_path / "bundle", **options)
    for output_directory in (tmp_path / "cli", tmp_path / "bundle"):
        (row,) = rows(output_directory / "scans.csv")
        assert row["status"] == "failed" and "detector network produced NaN or infinite" in row["message"]
        assert not list(output_directory.rglob("findings.json"))


def test_evaluation_raises_instead_of_counting_missed_nodules(crop_detector, crop, monkeypatch):
    inject_value(monkeypatch, crop_detector.pipeline, "detector", math.nan)
    with pytest.raises(InputError, match="the detector network produced NaN"):
        Trial.run(crop_detector.chain, as_scan(crop), NODULES[:1], [])


@pytest.mark.parametrize(
    ("bundle_name", "keys", "value"),
    [
        (PIPELINE, ("modes", "fused", "threshold"), math.nan),
        (PIPELINE, ("modes", "fused", "threshold"), 7),
        (PIPELINE, ("modes", "fused", "bias"), -math.inf),
        (PARTS["determiner"], ("outlines", "subsolid", "bias"), math.nan),
    ],
)
def test_invalid_calibration_value_raises(bundle_name, keys, value, bundle_directory, crop):
    content = read_json(path := bundle_directory / bundle_name / CALIBRATION)
    content[keys[0]][keys[1]][keys[2]] = value
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"calibration\.json"):
        Detector(bundles=bundle_directory, search_region="whole").detect(as_scan(crop))


@pytest.mark.skipif(not int8.is_supported(), reason="needs INT8 support")
@pytest.mark.parametrize("value", [math.nan, math.inf, 0])
def test_invalid_int8_range_raises(value, bundle_directory, crop):
    content = read_json(path := bundle_directory / PIPELINE / RANGES)
    for ranges in content["weights"].values():
        next(iter(ranges.values()))[0] = value
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"int8_ranges\.json"):
        Detector(bundles=bundle_directory, search_region="whole", device="cpu").detect(as_scan(crop))
