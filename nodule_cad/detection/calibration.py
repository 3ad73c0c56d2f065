"""Turning the stages' logits into one probability."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from scipy.special import expit

from data_prep.errors import InputError
from data_prep.files import read_json, write_json
from nodule_cad import options
from nodule_cad.detection.finite import NonFiniteOutputError
from nodule_cad.detection.marks import Mark

FORMAT_VERSION = 1
JUDGES = {"fused": ("detector", "determiner"), "joint3d": ("detector",), "cascade": ("candidate", "determiner")}


@dataclass(frozen=True)
class Calibration:
    """A logistic curve over the logits of a mode's `JUDGES` and the mark's size, and its threshold."""

    slopes: dict[str, float]
    bias: float
    threshold: float
    fitted_to: dict[str, str]  # The hash of each judge's weights.

    @classmethod
    def plain(cls, mode: str) -> Calibration:
        """The mean of the logits."""
        return cls(dict.fromkeys(JUDGES[mode], 1 / len(JUDGES[mode])), 0.0, 0.5, {})

    def probability(self, mark: Mark) -> float:
        logit = self.bias + sum(slope * getattr(mark, name) for name, slope in self.slopes.items())
        if not math.isfinite(logit):
            raise NonFiniteOutputError(
                f"the calibrated logit of a detection is {logit}, so there is no result. "
                "Restore the networks' weights and calibration.json."
            )
        return float(expit(logit))


def read_calibration(path: Path, mode: str) -> Calibration:
    with stored_calibration(path, FORMAT_VERSION) as content:
        calibration = Calibration(**content["modes"][mode])
        options.number(f"The threshold in {path}", calibration.threshold, 0, 1)
        return calibration


@contextmanager
def stored_calibration(path: Path, newest_version: int) -> Iterator[dict[str, Any]]:
    """The file's content. Whatever the block finds missing in it becomes a refusal."""
    try:
        content = read_json(path)
        if content["format_version"] > newest_version:
            raise InputError(f"{path} is from a later release. Upgrade nodule-cad to read it.")
        _validate_finite_numbers(content, path)
        yield content
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or corrupt. Restore it from the bundle.") from error


def _validate_finite_numbers(content: object, path: Path) -> None:
    try:
        json.dumps(content, allow_nan=False)
    except ValueError as error:
        raise InputError(f"{path} is corrupt: it contains NaN or infinity. Restore it from the bundle.") from error


def write_calibrations(path: Path, modes: dict[str, Calibration]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "modes": {mode: asdict(one) for mode, one in modes.items()}})
