"""A real MONAI Label server, in its own environment, over HTTP on the loopback interface."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import requests
import torch
from support import LIDC_NODULES, ROOT, as_scan, assert_at, free_port, save
from test_outputs import volume

from data_prep.phantom import NODULES, chest_phantom
from data_prep.reading.discovery import read_scan
from data_prep.volume import Volume
from nodule_cad.store.layout import BUNDLES, PARTS, PIPELINE

pytestmark = pytest.mark.label
COMMAND = ROOT / ".venv-label" / "bin" / "nodule-cad"


class Server:
    def __init__(self, folder, port):
        self.folder, self.url, self.session = folder, f"http://127.0.0.1:{port}", requests.Session()
        self.session.trust_env = False
        self.session.headers["Connection"] = "close"  # The server drops a connection after a failed request.

    def call(self, method, path, **options):
        return self.session.request(method, self.url + path, timeout=300, **options)

    def infer(self, model, image, output, **params):
        query = {"image": image, "output": output}
        return self.call("POST", f"/infer/{model}", params=query, data={"params": json.dumps(params)})

    def mask(self, model, image, **params):
        answer = self.infer(model, image, "image", **params)
        assert answer.status_code == 200, answer.text
        (self.folder / "answer.nii.gz").write_bytes(answer.content)
        return volume(self.folder / "answer.nii.gz")

    def boxes(self, image, **params):
        answer = self.infer(PARTS["detector"], image, "json", **params)
        assert answer.status_code == 200, answer.text
        return answer.json()["box"]

    def train(self, model, image, label):
        with label.open("rb") as file:
            submitted = self.call(
                "PUT", "/datastore/label", params={"image": image}, files={"label": (label.name, file)}
            )
        assert submitted.status_code == 200, submitted.text
        weights = self.folder / "app" / "model" / model / "models" / "model.pt"
        before, settings = weights.read_bytes(), {"max_epochs": 1, "steps_per_epoch": 3, "learning_rate": 0.002}
        answer = self.call("POST", f"/train/{model}", params={"run_sync": True}, json=settings)
        assert answer.status_code == 200 and weights.read_bytes() != before, answer.text
        assert image in (weights.parent / "trained_on.txt").read_text().split()
        self.call("DELETE", "/datastore/label", params={"id": image, "tag": "final"})


@pytest.fixture(scope="module")
def chest(request, detector, phantom):
    """A real scan where there is one, else the phantom. It is examined, and has its nodules' places."""
    if os.environ.get("NODULE_CAD_DATA"):
        return request.getfixturevalue("lidc"), [place for place, _ in LIDC_NODULES]
    return detector.examine(as_scan(phantom)), [nodule.center_lps_mm for nodule in NODULES]


@contextmanager
def started(folder, studies):
    subprocess.run([COMMAND, "label-setup", "app"], cwd=folder, check=True)
    server = Server(folder, port := free_port())
    with subprocess.Popen(
        [COMMAND, "label-start", "app", "--studies", studies, "--port", str(port)], cwd=folder
    ) as process:
        try:
            deadline, ready, server.pid = time.monotonic() + 180, False, process.pid
            while not ready:
                assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.5)
                with suppress(requests.ConnectionError):
                    ready = server.call("GET", "/info/").ok
            yield server
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(chest, phantom, tmp_path_factory):
    folder = tmp_path_factory.mktemp("label")
    scans = {"chest": chest[0].scan.volume, "healthy": chest_phantom([], spacing_kji_mm=2), "phantom": phantom}
    for name, scan in {**scans, "scaled": Volume((phantom.data + 1024) / 2000, phantom.grid)}.items():
        save(scan, folder / "studies" / f"{name}.nii.gz")
    with started(folder, "studies") as server:
        yield server


def test_it_finds_torchrun_and_answers_no_other_site(server):
    environment = dict(
        line.split("=", 1) for line in Path(f"/proc/{server.pid}/environ").read_text().split("\0") if line
    )
    assert shutil.which("torchrun", path=environment["PATH"]) == str(COMMAND.with_name("torchrun"))
    assert server.call("GET", "/info/", headers={"Origin": "http://elsewhere.example"}).status_code == 403


def test_every_bundle_is_offered(server):
    info = server.call("GET", "/info/").json()
    assert set(BUNDLES) <= info["models"].keys() & info["trainers"].keys()
    assert [info["models"][name]["type"] for name in (PARTS["detector"], PIPELINE)] == ["detection", "segmentation"]
    assert info["models"][PARTS["lung"]]["labels"] == {"right lung": 1, "left lung": 2}


def test_lungs_come_back_on_the_inputs_grid_and_the_right_sides(server, chest):
    examined, _ = chest
    lungs = server.mask(PARTS["lung"], "chest")
    assert lungs.grid.kji_to_lps == pytest.approx(examined.scan.volume.grid.kji_to_lps, abs=1e-3)
    assert np.mean(lungs.numpy() != examined.lung_mask()) < 1e-4
    right, left = (lungs.grid.lps_from_kji(np.argwhere(lungs.numpy() == side).mean(axis=0))[0] for side in (1, 2))
    assert right < -40 and left > 40


def test_lobes_come_back_as_the_pipeline_has_them(server, chest):
    assert np.mean(server.mask(PARTS["lobes"], "chest").numpy() != chest[0].lobe_mask()) < 1e-3


def test_boxes_lie_on_the_three_nodules_and_in_the_lungs(server, chest):
    examined, expected = chest
    places = [box[:3] for box in server.boxes("chest")]
    assert_at(places, expected, 3)
    assert all(examined.lungs.touches(place, 2) for place in places)


def test_painted_nodules_equal_the_command_lines(server, detector):
    expected = detector.examine(read_scan(server.folder / "studies" / "chest.nii.gz")).nodule_mask() > 0
    assert expected.any() and np.array_equal(server.mask(PIPELINE, "chest").numpy() > 0, expected)


def test_the_threshold_is_set_per_request(server):
    assert server.boxes("phantom", threshold=1) == [] and len(server.boxes("phantom")) == 3
    assert not server.mask(PIPELINE, "phantom", threshold="1").data.any()


def test_no_nodules_is_empty_and_a_wrong_input_fails(server):
    assert server.boxes("healthy") == [] and not server.mask(PIPELINE, "healthy").data.any()
    refused = server.infer(PIPELINE, "scaled", "json")
    assert refused.status_code == 422 and "Hounsfield units" in refused.json()["detail"]
    assert server.infer(PIPELINE, "phantom", "json", threshold="high").status_code >= 400


@pytest.mark.parametrize("model", [PARTS["lung"], PARTS["lobes"], PIPELINE])
def test_training_from_a_submitted_mask_changes_inference(server, model):
    before = server.mask(model, "phantom")
    server.train(model, "phantom", server.folder / "answer.nii.gz")
    assert not torch.equal(server.mask(model, "phantom").data, before.data)


def test_training_from_submitted_boxes_changes_inference(server):
    before = server.boxes("phantom")
    (server.folder / "boxes.json").write_text(
        json.dumps({"markups": [{"center": box[:3], "size": box[3:]} for box in before]})
    )
    server.train(PARTS["detector"], "phantom", server.folder / "boxes.json")
    assert server.boxes("phantom") != before
