"""Where one scan's time goes, what each network achieves, and each mode's time without reading and writing."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode
from variants import VARIANTS, variant

from data_prep.reading.discovery import read_scan
from nodule_cad import Detector
from nodule_cad.engines.writer_steps import Delivery, WriteDicomd, WriteMarkupsd, WriteMasksd, WriteReportd

REPEATS = 3


def timed(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(REPEATS + 1):
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def marks(pipeline, volume) -> list:
    return pipeline.marks(pipeline.search(volume))


def network_rates(pipeline, volume, precision: str) -> None:
    """Replays the inputs that each network got. torch counts the operations of floating point only."""
    counted = Detector(precision=precision, int8=False).pipeline.loaded
    inputs, calls = defaultdict(list), {part: loaded.run for part, loaded in pipeline.loaded.items()}
    for part, call in calls.items():
        pipeline.loaded[part] = replace(
            pipeline.loaded[part], run=lambda image, part=part, call=call: inputs[part].append(image) or call(image)
        )
    pipeline.marks(search := pipeline.search(volume))
    pipeline.lobes(search)
    for part, call in calls.items():
        with FlopCounterMode(display=False) as counter:
            list(map(counted[part].run, inputs[part]))
        gigaflop, seconds = (
            counter.get_total_flops() / 1e9,
            timed(lambda call=call, part=part: list(map(call, inputs[part]))),
        )
        print(f"{part} network: {seconds:.2f} s, {gigaflop:.0f} GFLOP, {gigaflop / seconds:.0f} GFLOP/s")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("--precision", default="auto")
    given = parser.parse_args()
    scan, detector = read_scan(given.scan), Detector(precision=given.precision)
    print(f"finding and reading {scan.volume.grid.shape}: {timed(partial(read_scan, given.scan)):.2f} s")
    print(f"lungs: {timed(partial(detector.pipeline.search, scan.volume)):.2f} s")
    for name in VARIANTS[:-1]:
        print(f"marks of {name}: {timed(partial(marks, variant(name, given.precision).pipeline, scan.volume)):.2f} s")
    print(f"searching and measuring: {timed(partial(detector.examine, scan)):.2f} s")
    examined = detector.examine(scan)
    with tempfile.TemporaryDirectory() as folder:
        delivery = Delivery(Path(folder), (), source="scan", replaces=Path(folder))
        for step in (WriteMasksd(), WriteMarkupsd(), WriteReportd(), WriteDicomd()):
            print(f"writing {step.output}: {timed(partial(step.write, examined, delivery)):.2f} s")
    network_rates(detector.pipeline, scan.volume, given.precision)


if __name__ == "__main__":
    main()
