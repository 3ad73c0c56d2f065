"""Time and memory as the input grows: a long scan, a long batch, a large training set, and FROC on 888 scans."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from processes import bundle, cost, detect
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_prep.geometry import Grid
from data_prep.reading.discovery import read_scan
from data_prep.training_set.cases import load_cases, write_manifest
from data_prep.writing import write_nifti
from nodule_cad.store.layout import BUNDLES, PARTS, find_bundle
from nodule_cad.writers.tables import write_csv


def scans(series: Path, folder: Path) -> None:
    volume = read_scan(series).volume
    write_nifti(volume.numpy(), volume.grid, folder / "usual.nii.gz")
    steps = volume.grid.kji_to_lps[:3, :3].T * [[0.1], [1], [1]]
    grid = Grid.from_steps(np.multiply(volume.grid.shape, (10, 1, 1)), volume.grid.lps_from_kji([0, 0, 0]), steps)
    write_nifti(volume.resample(grid, nearest=True).numpy(), grid, folder / "long.nii.gz")
    for name, slices in (("usual", volume.grid.shape[0]), ("long", grid.shape[0])):
        print(f"{slices} slices: {cost(detect(folder / f'{name}.nii.gz'))}", flush=True)
    for count in (5, 50):
        (batch := folder / f"batch{count}").mkdir()
        for index in range(count):
            (batch / f"{index}.nii.gz").hardlink_to(folder / "usual.nii.gz")
        print(f"{count} scans: {cost(detect(batch))}", flush=True)


def training(prepared: Path, folder: Path) -> None:
    """The larger set is ten links to each case."""
    cases = []
    for number in range(10):
        for case in load_cases(prepared):
            (folder / "large" / "cases").mkdir(parents=True, exist_ok=True)
            cases.append(replace(case, folder=folder / "large" / "cases" / f"{case.id}-{number}"))
            cases[-1].folder.symlink_to(case.folder.absolute())
    write_manifest(folder / "large", cases)
    runs = [(name, prepared.absolute()) for name in BUNDLES] + [(PARTS["detector"], folder / "large")]
    for index, (name, data) in enumerate(runs):
        options = ["--dataset_dir", data, "--output_dir", folder / str(index), "--epochs", 2, "--steps_per_epoch", 25]
        options += ["--validation_steps", 0, "--train::trainer::first_hard_places", "$None"]
        whole = cost(bundle(find_bundle(name), "train.json", *options))
        log = EventAccumulator(str(folder / str(index) / "logs")).Reload()
        first, second = log.Scalars("train/loading_share")
        step = (second.wall_time - first.wall_time) / 25
        print(
            f"{name} on {data.name}: {step:.2f} s a step, {second.value:.0%} of it loading, {whole.gigabytes:.2f} GB",
            flush=True,
        )


def froc(folder: Path) -> None:
    rng, columns = np.random.default_rng(0), ["seriesuid", "coordX", "coordY", "coordZ"]
    for name, last, count, low, high in (
        ("marks", "probability", 100, 0, 1),
        ("nodules", "diameter_mm", 2, 4, 30),
        ("excluded", "diameter_mm", 40, 4, 10),
    ):
        rows = (
            [scan, *rng.uniform(0, 99, 3).tolist(), rng.uniform(low, high)] for scan in range(888) for _ in range(count)
        )
        write_csv(folder / f"{name}.csv", [*columns, last], rows)
    write_csv(folder / "scans.csv", ["seriesuid"], ([scan] for scan in range(888)))
    tables = [folder / "marks.csv", "--annotations", folder / "nodules.csv", "--excluded", folder / "excluded.csv"]
    print(f"froc, 888 scans of 100 marks: {cost(['-m', 'nodule_cad', 'froc', *tables], 3)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=Path, help="a DICOM series, for the long scan and batch")
    parser.add_argument("--prepared", type=Path, help="prepared data, for the training steps")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        froc(Path(temporary))
        if given.series:
            scans(given.series, Path(temporary))
        if given.prepared:
            training(given.prepared, Path(temporary))


if __name__ == "__main__":
    main()
