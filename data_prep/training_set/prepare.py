"""From annotated scans to a prepared data set."""

import multiprocessing
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from tqdm import tqdm

from data_prep.contact_sheet import Tile, draw_contact_sheet
from data_prep.errors import InputError
from data_prep.files import PRIVATE_FOLDER, read_json_object
from data_prep.geometry import Grid, lps_from_ras
from data_prep.ownership import ledger_of, locked, refuse_in_the_way, staging
from data_prep.training_set.cases import CASE_FILES, FORMAT, MANIFEST, SPLITS, Case, write_manifest
from data_prep.training_set.convert import convert
from data_prep.training_set.jobs import Inputs, Job, make_ids_distinct
from data_prep.training_set.plan import RAS_REMEDY, plan

SHEET, SHEET_NODULES = "annotations.png", 120
MAX_WORKERS = 8  # Each holds about 1.5 GB.


def prepare(inputs: Inputs, output: Path, workers: int | None = None, more: Sequence[Job] = ()) -> list[Case]:
    """`more` are scans that come with their annotations."""
    with locked(output):
        return _prepare(plan(inputs, output, more), output, workers)


def prepare_jobs(jobs: Sequence[Job], output: Path, workers: int | None = None) -> list[Case]:
    with locked(output):
        return _prepare(make_ids_distinct(jobs), output, workers)


def _prepare(jobs: Sequence[Job], output: Path, workers: int | None) -> list[Case]:
    """Earlier data in `output` stays as it is until every scan is converted and checked."""
    finished, staged = output / "cases", output / PRIVATE_FOLDER / "cases"
    ledger = ledger_of(output, "prepare", _is_ours)
    foreign_cases = [path for job in jobs for path in _in_the_way(finished / job.source.id)]
    refuse_in_the_way(ledger.in_the_way((MANIFEST, SHEET)) + foreign_cases)
    cases = _converted(partial(convert, finished=finished, staged=staged), jobs, workers)
    with staging(output, "prepare") as place:
        _draw_annotations(cases, place / SHEET)
        if problem := _looks_like_ras(cases):
            picture = (place / SHEET).replace(output / PRIVATE_FOLDER / SHEET)
            raise InputError(f"{problem} (see {picture}). {RAS_REMEDY}")
        write_manifest(place, cases)
        ledger.remove([MANIFEST])  # It must not vouch for a mixture, should this be killed.
        cases = [_moved(case, finished / case.id) for case in cases]
        ledger.replace([place / SHEET, place / MANIFEST])
    shutil.rmtree(staged, ignore_errors=True)
    return cases


def _converted(convert_one: Callable[[Job], Case], jobs: Sequence[Job], workers: int | None) -> list[Case]:
    workers = workers or min(os.cpu_count() or 1, MAX_WORKERS, (len(jobs) + 3) // 4)
    progress = partial(tqdm, total=len(jobs), desc="prepare", unit="scan")
    if workers == 1:
        return list(progress(map(convert_one, jobs)))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        return list(progress(pool.map(convert_one, jobs)))


def _is_ours(path: Path) -> bool:
    """The manifest says so itself. The picture counts beside a case of ours."""
    if path.name == MANIFEST:
        return read_json_object(path).get("format") == FORMAT
    return any(map(_is_case, path.parent.glob("cases/*")))


def _is_case(folder: Path) -> bool:
    return {"fingerprint", "origin_lps_mm", "outlined"} <= read_json_object(folder / "case.json").keys()


def _in_the_way(folder: Path) -> list[Path]:
    if _is_case(folder):
        return []
    if folder.exists() and not folder.is_dir():
        return [folder]
    return [folder / name for name in CASE_FILES if os.path.lexists(folder / name)]


def _moved(case: Case, folder: Path) -> Case:
    """`case.json` goes first, so that the folder is known as ours, but passes for finished only at the end."""
    if case.folder == folder:
        return case
    folder.mkdir(parents=True, exist_ok=True)
    replace(case, folder=folder, fingerprint="").save()
    (case.folder / "case.json").unlink()
    for name in CASE_FILES[:-1]:
        if (case.folder / name).exists():
            shutil.move(case.folder / name, folder / name)
    (moved := replace(case, folder=folder)).save()
    return moved


def summary(cases: Sequence[Case]) -> str:
    lines = [
        f"{'split':<6}{'patients':>9}{'scans':>7}{'without nodules':>17}{'crops':>7}{'nodules':>9}{'outlined':>10}"
    ]
    for split in SPLITS:
        if chosen := [case for case in cases if case.split == split]:
            scans = [case for case in chosen if not case.is_crop]
            outlined = [flag for case in chosen for flag in case.outlined[: 1 if case.is_crop else None]]
            lines.append(
                f"{split:<6}{len({case.patient for case in chosen}):>9}{len(scans):>7}"
                f"{sum(not case.nodules for case in scans):>17}{len(chosen) - len(scans):>7}"
                f"{len(outlined):>9}{sum(outlined):>10}"
            )
    return "\n".join(lines)


def _draw_annotations(cases: Sequence[Case], path: Path) -> None:
    nodules = [(case, nodule) for case in cases for nodule in case.nodules[: 1 if case.is_crop else None]]
    shown = sorted(nodules, key=lambda pair: pair[0].is_crop)[:SHEET_NODULES]
    tiles = [
        Tile(case.volume("image"), n.center_lps_mm, n.diameter_mm, f"{case.id[-34:]}\n{n.diameter_mm:.1f} mm")
        for case, n in shown
    ]
    draw_contact_sheet(tiles, path)


def _looks_like_ras(cases: Sequence[Case]) -> str | None:
    """Most scans are centred on x = y = 0, so RAS coordinates land inside them, only not on the nodules."""
    pairs = [(case, nodule) for case in cases if not case.is_crop for nodule in case.nodules]
    as_given = sum(_stands_out(case, n.center_lps_mm, n.diameter_mm) for case, n in pairs)
    negated = sum(_stands_out(case, lps_from_ras(n.center_lps_mm), n.diameter_mm) for case, n in pairs)
    if negated > as_given and 2 * negated > len(pairs):
        return (
            f"x and y look like RAS: {as_given} of {len(pairs)} annotations lie on something dense in the lungs, and "
            f"{negated} would with both negated"
        )
    return None


def _stands_out(case: Case, center_lps_mm: ArrayLike, diameter_mm: float) -> bool:
    hu = case.volume("image").resample(Grid.centered(9, center_lps_mm, diameter_mm / 5)).numpy()
    around = np.quantile(hu, 0.25)
    return bool(case.grid.contains(center_lps_mm) and around < -500 and hu[3:6, 3:6, 3:6].mean() > around + 150)
