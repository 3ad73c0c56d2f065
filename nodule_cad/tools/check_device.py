"""Checking and timing a device against the processor."""

import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from ignite.engine import Events

from data_prep.phantom import NODULES, chest_phantom, made_up_lobes, save_phantom
from data_prep.reading.discovery import find_one, read_scan
from data_prep.reading.scan import Scan
from data_prep.training_set.jobs import Job
from data_prep.training_set.prepare import prepare_jobs
from data_prep.writing import write_nifti
from nodule_cad.devices import choose_device
from nodule_cad.engines.chain import Chain, pipeline_config
from nodule_cad.store.configs import build, read_config
from nodule_cad.store.layout import BUNDLES, find_bundle
from nodule_cad.store.results import Result

_SEARCHES = 3
_SAME_MM, _SAME_SHARE = 0.5, 0.05  # Of a finding's diameter, where that is more.
_NEAR_THRESHOLD = 0.1  # Rounding may move a mark this close to the threshold across it.


def check_device(device: str, path: Path | None) -> str | None:
    """Prints each time as it is measured. Returns what differs, if anything does."""
    name = str(choose_device(device))
    scan = read_scan(path) if path else Scan("phantom", chest_phantom(), 1.5)
    (expected, cpu_seconds), (found, seconds) = _timed_search(scan, "cpu", "fp32"), _timed_search(scan, name, "auto")
    print(f"A search: {seconds:.2f} s on {name}, {cpu_seconds:.2f} s on the processor in fp32")
    with tempfile.TemporaryDirectory() as temporary:
        data = _prepared_phantom(Path(temporary))
        for bundle in BUNDLES:
            own, cpu = (_timed_step(bundle, data, one, data / f"{bundle}-{n}") for n, one in enumerate((name, "cpu")))
            print(f"A training step of {bundle}: {own:.2f} s on {name}, {cpu:.2f} s on the processor")
    if differing := _unmatched(expected, found) + _unmatched(found, expected):
        return f"The findings on {name} differ from the processor's, at {differing}. Try --precision fp32."
    print(f"The findings agree: {len(found.findings)} on {name}, {len(expected.findings)} on the processor.")
    return None


def _timed_search(scan: Scan, device: str, precision: str) -> tuple[Result, float]:
    """The first search warms the device up, and does not count."""
    chain, seconds = Chain.of(pipeline_config(device=device, precision=precision)), []
    for _ in range(_SEARCHES):
        began = time.perf_counter()
        result = chain.examine(scan).result
        seconds.append(time.perf_counter() - began)
    return result, statistics.median(seconds[1:])


def _prepared_phantom(folder: Path) -> Path:
    save_phantom(folder / "phantom.nii.gz")
    lobes = made_up_lobes(chest_phantom())
    write_nifti(lobes.numpy(), lobes.grid, folder / "lobes.nii.gz")
    job = Job(find_one(folder / "phantom.nii.gz"), "phantom", "phantom", "train", nodules=list(NODULES))
    job.lobe_mask = folder / "lobes.nii.gz"
    prepare_jobs([job], folder, workers=1)
    return folder


def _timed_step(bundle: str, data: Path, device: str, output: Path) -> float:
    """Two epochs, so that the 3D detector trains its second stage too."""
    config = read_config(find_bundle(bundle), "train.json")
    config |= {"dataset_dir": data, "output_dir": output, "device": device, "epochs": 2, "steps_per_epoch": 1}
    config["workers"], config["train"]["handlers"] = 0, []
    config["train"]["trainer"]["first_hard_places"] = None
    trainer, times = build(config, "train::trainer"), []
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: times.append(-time.perf_counter()))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: times.append(times.pop() + time.perf_counter()))
    with redirect_stdout(StringIO()):
        trainer.run()
    return min(times)


def _unmatched(one: Result, other: Result) -> list[Sequence[float]]:
    """The places of the first result's clear findings that the other lacks, or measures differently."""
    places: list[Sequence[float]] = []
    for finding in (f for f in one.findings if f.probability >= (one.threshold or 0) + _NEAR_THRESHOLD):
        errors = (
            max(math.dist(finding.center_lps_mm, twin.center_lps_mm), abs(finding.diameter_mm - twin.diameter_mm))
            for twin in other.findings
        )
        if min(errors, default=math.inf) > max(_SAME_MM, _SAME_SHARE * finding.diameter_mm):
            places.append(finding.center_lps_mm)
    return places
