"""Timing whole processes."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

# A process starts with its parent's peak memory, so the parent must be small.
_LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Cost:
    seconds: list[float]
    gigabytes: float

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        spread = (
            f" ({min(self.seconds):.2f} to {max(self.seconds):.2f}, {len(self.seconds)} runs)"
            if self.seconds[1:]
            else ""
        )
        return f"{self.median:.2f} s{spread}, {self.gigabytes:.2f} GB"


def cost(arguments: Sequence[object], repeats: int = 1, python: object = sys.executable, **environment: str) -> Cost:
    """Runs Python with the arguments, each time in a new, empty folder, so that no result is reused."""
    seconds, peak = [], 0
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-S", "-c", _LAUNCHER, str(python), *map(str, arguments)]
            done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-3000:])
        elapsed, kilobytes = map(float, done.stdout.split())
        seconds.append(elapsed)
        peak = max(peak, kilobytes)
    return Cost(seconds, peak * 1024 / 1e9)


def detect(scans: object, *options: object) -> list[object]:
    return ["-m", "nodule_cad", "detect", scans, "-o", "out", *options]


def bundle(root: object, config: str, *options: object) -> list[object]:
    return ["-m", "monai.bundle", "run", "--bundle_root", root, "--config_file", f"{root}/configs/{config}", *options]
