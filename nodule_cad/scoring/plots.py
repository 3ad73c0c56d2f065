"""The FROC and precision-recall curves as pictures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from data_prep.files import atomic
from nodule_cad.scoring.froc import RATES, Froc

_MAKER = "nodule-cad plot"


def is_our_plot(path: Path) -> bool:
    return path.is_file() and _MAKER.encode() in path.read_bytes()


def plot_froc(froc: Froc, path: Path) -> None:
    rates = np.geomspace(RATES[0], RATES[-1], 97)
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    limits = list(map(froc.interval, np.interp(rates, *froc.curve()), froc.resampled(rates).T))
    axes.fill_between(rates, *np.transpose(limits), alpha=0.25, label="95% interval")
    axes.plot(rates, np.interp(rates, *froc.curve()), label=f"CPM {np.interp(RATES, *froc.curve()).mean():.3f}")
    axes.set_xscale("log", base=2)
    axes.set_xticks(RATES, [f"{rate:g}" for rate in RATES])
    axes.set(xlabel="False positives a scan", ylabel="Sensitivity", xlim=(RATES[0], RATES[-1]), ylim=(0, 1.01))
    axes.set_title(f"{froc.searched.sum()} scans, {froc.nodules.sum()} nodules")
    axes.legend(loc="lower right")
    _save(figure, path)


def plot_precision_recall(precision: Sequence[float], recall: Sequence[float], area: float, path: Path) -> None:
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.step(recall, precision)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.01), title=f"Area {area:.3f}")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    figure.axes[0].grid(alpha=0.3)
    with atomic(path) as temporary:
        figure.savefig(temporary, dpi=120, metadata={"Creator": _MAKER})
