"""The config is the program: each overlay must change the result. The examples are those of docs/extending.md."""

import json
import re
import shutil

import monai
import pytest
import torch
from support import BRIEF, BUNDLES, ROOT, around_nodule, assert_at, python, rows, run_bundle, save, save_with_itk

from data_prep.phantom import NODULES
from nodule_cad import Detector, InputError
from nodule_cad.cli import main
from nodule_cad.store.configs import build, read_config
from nodule_cad.store.layout import PARTS, PIPELINE
from nodule_cad.store.weights import read_weights

EXAMPLES = dict(re.findall(r"`(\w+)\.json`[^`]*:\n\n```json\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S))
ADDED = "+train#preprocessing#transforms"
BROKEN = {"_target_": "Lambdad", "keys": "image", "func": "$lambda image: 1 / 0"}


@pytest.fixture
def overlay(tmp_path):
    def write(content):
        (path := tmp_path / "overlay.json").write_text(
            EXAMPLES[content] if isinstance(content, str) else json.dumps(content)
        )
        return path

    return write


@pytest.fixture
def crop(phantom, tmp_path):
    return save(around_nodule(phantom), tmp_path / "crop.nii")


def search(crop, *overlays):
    run_bundle(
        PIPELINE, "inference.json", *overlays, dataset_dir=crop, output_dir=crop.parent / "out", search_region="whole"
    )
    return rows(crop.parent / "out" / "findings.csv")


def test_a_transform_changes_the_result_alike_by_every_way_in(crop, overlay, tmp_path):
    (plain,), (smoothed,) = search(crop), search(crop, path := overlay("denoise"))
    assert smoothed["probability"] != plain["probability"] or smoothed["diameter_mm"] != plain["diameter_mm"]
    assert (
        main(["detect", str(crop), "-o", str(tmp_path / "cli"), "--search-region", "whole", "--overlay", str(path)])
        == 0
    )
    assert rows(tmp_path / "cli" / "findings.csv") == [smoothed]
    (finding,) = Detector(search_region="whole", overlays=[path]).detect(crop).findings
    assert finding.diameter_mm == pytest.approx(float(smoothed["diameter_mm"]), abs=0.06)


@pytest.mark.parametrize("chain", ["preprocessing", "postprocessing"])
def test_a_step_that_fails_fails_the_scan(chain, crop, overlay):
    with pytest.raises(InputError, match="refused or failed"):
        search(crop, overlay({f"+{chain}#transforms": [BROKEN]}))
    (scan,) = rows(crop.parent / "out" / "scans.csv")
    assert scan["status"] == "failed" and "errors.log" in scan["message"]
    assert "ZeroDivisionError" in (crop.parent / "out" / ".nodule-cad" / "errors.log").read_text()


def test_a_step_that_leaves_hounsfield_units_is_refused(crop, overlay):
    path = overlay({"+preprocessing#transforms": [{"_target_": "ScaleIntensityd", "keys": "image"}]})
    with pytest.raises(InputError, match="must keep Hounsfield units"):
        Detector(search_region="whole", overlays=[path]).detect(crop)


def test_a_step_may_change_the_grid(phantom, crop, overlay):
    steps = [
        {"_target_": "Orientationd", "keys": "image", "axcodes": "SAR", "labels": ["LR", "PA", "IS"]},
        {"_target_": "Spacingd", "keys": "image", "pixdim": [1, 1, 1]},
    ]
    examined = Detector(search_region="whole", overlays=[overlay({"+preprocessing#transforms": steps})]).examine(crop)
    assert_at([finding.center_lps_mm for finding in examined.result.findings], [NODULES[0].center_lps_mm], 1.5)
    assert examined.nodule_mask().shape == around_nodule(phantom).grid.shape and examined.nodule_mask().any()


def test_the_pipeline_takes_a_step_from_a_networks_own_bundle(crop, tmp_path):
    bundles = shutil.copytree(BUNDLES, tmp_path / "bundles")
    config = json.loads((path := bundles / PARTS["determiner"] / "configs" / "inference.json").read_text())
    config["preprocessing"]["transforms"].append(BROKEN)
    path.write_text(json.dumps(config))
    with pytest.raises(ZeroDivisionError):
        Detector(search_region="whole", bundles=bundles).detect(crop)


def test_a_handler_sees_each_scan(crop, overlay, capfd, caplog):
    search(crop, overlay("timing"))
    assert re.search(r"Iter: 1/1 -- seconds: \d", "".join(capfd.readouterr()) + caplog.text)


def test_a_cut_in_the_config_decides_what_is_marked(phantom_result, phantom_file, overlay):
    fewer = Detector(overlays=[overlay({"fusion#most_judged": 1})]).detect(phantom_file)
    assert 0 < len(fewer.findings) < len(phantom_result.findings) == 3


def test_an_image_in_memory_gives_the_findings_of_its_file(quick, phantom, crop, tmp_path):
    import itk

    save_with_itk(around_nodule(phantom), tmp_path / "crop.mha")
    loaded = monai.transforms.LoadImage(ensure_channel_first=True)(crop)
    (expected,) = quick.detect(crop).findings
    for image in (loaded, loaded[0], itk.imread(tmp_path / "crop.mha")):
        (found,) = quick.detect(image).findings
        assert (*found.center_lps_mm, found.diameter_mm) == pytest.approx(
            (*expected.center_lps_mm, expected.diameter_mm)
        )
    with pytest.raises(InputError):
        quick.detect(loaded.as_tensor())


def test_a_python_caller_keeps_its_allocator(crop):
    program = f"""
import sys, nodule_cad.memory
nodule_cad.memory.tune_process = None
import support
nodule_cad.Detector(search_region="whole").detect(sys.argv[1])
support.run_bundle("{PIPELINE}", "inference.json", dataset_dir=sys.argv[1], output_dir="out", search_region="whole")
"""
    assert "1 ok" in python("-c", program, crop, cwd=crop.parent, PYTHONPATH=str(ROOT / "tests")).stdout


def test_the_command_ends_with_one_line(tmp_path):
    config = BUNDLES / PIPELINE / "configs" / "inference.json"
    done = python("-m", "monai.bundle", "run", "--config_file", config, "--treshold", 1, check=False)
    assert done.returncode == 1 and "Did you mean 'threshold'?" in done.stderr and "Traceback" not in done.stderr


def train(part, prepared, folder, *overlays):
    settings = {**BRIEF, "train::trainer::first_hard_places": "$None"} if part == "determiner" else BRIEF
    run_bundle(PARTS[part], "train.json", *overlays, dataset_dir=prepared, output_dir=folder, **settings)
    return torch.cat([weight.flatten() for weight in read_weights(folder / "last.pt").values()])


@pytest.mark.parametrize(
    ("part", "example"),
    [
        ("lung", "focal"),
        ("candidate", "focal"),
        ("determiner", "focal"),
        ("detector", "contrast"),
        ("candidate", "cosine"),
    ],
)
def test_a_training_overlay_changes_the_weights(part, example, prepared, overlay, tmp_path):
    plain = train(part, prepared, tmp_path / "plain")
    assert not torch.equal(train(part, prepared, tmp_path / "changed", overlay(example)), plain)


@pytest.mark.parametrize("part", ["candidate", "detector"])
def test_labels_and_boxes_follow_a_transform_that_moves_the_image(part, prepared, overlay):
    def patch(*steps):
        path = overlay({"dataset_dir": str(prepared), "sampler#shares": {"nodule": 1}, ADDED: list(steps)})
        return build(read_config(BUNDLES / PARTS[part], "train.json", path), "train::dataset")[0, 0]

    plain, flipped = patch(), patch({"_target_": "Flipd", "keys": "image", "spatial_axis": 2})
    assert torch.equal(flipped.image, plain.image.flip(2))
    assert len(plain.nodules) and torch.allclose(flipped.nodules[:, 2], plain.image.shape[2] - 1 - plain.nodules[:, 2])
    for name, values in plain.maps.items():
        assert torch.allclose(flipped.maps[name], values.flip(3), atol=1e-4)


def test_a_handler_logs_the_loss_of_each_step(prepared, overlay, tmp_path, capfd, caplog):
    train("candidate", prepared, tmp_path / "run", overlay("every_step"))
    assert re.search(r"Iter: 2/2 -- loss: \d", "".join(capfd.readouterr()) + caplog.text)


def test_monais_own_handler_saves_each_epoch(prepared, overlay, tmp_path):
    train("candidate", prepared, tmp_path / "run", overlay("each_epoch"))
    saved, last = map(read_weights, (tmp_path / "run/epochs/model_epoch=1.pt", tmp_path / "run/last.pt"))
    assert all(torch.equal(saved[name], last[name]) for name in last)


def test_an_added_scheduler_is_not_overruled(prepared, overlay, tmp_path):
    still = {"_target_": "torch.optim.lr_scheduler.ConstantLR", "optimizer": "@optimizer", "factor": 1e-20}
    added = overlay({"+train#handlers": [{"_target_": "LrScheduleHandler", "lr_scheduler": still}]})
    train("candidate", prepared, tmp_path / "run", added)
    shipped, trained = map(read_weights, (BUNDLES / PARTS["candidate"] / "models/model.pt", tmp_path / "run/last.pt"))
    assert all(torch.allclose(trained[name], shipped[name].float()) for name in shipped if name.endswith("weight"))


@pytest.mark.parametrize("part", ["candidate", "detector"])
def test_the_network_is_called_through_the_configs_inferer(part, prepared, overlay, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(part, prepared, tmp_path / "run", overlay({"train#inferer": "$lambda *given, **named: 1 / 0"}))
