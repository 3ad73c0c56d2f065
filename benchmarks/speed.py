"""From disk to disk: a whole process, and each further scan of a batch, beside MONAI's nodule bundle."""

import argparse
import tempfile
from pathlib import Path

import pydicom
from processes import bundle, cost, detect

from data_prep.reading.discovery import find_one


def copies(series: Path, folder: Path, count: int) -> Path:
    """The series under new UIDs, so that none is taken for a repeat."""
    for index, file in enumerate(find_one(series).files):
        image = pydicom.dcmread(file.path)
        for number in range(count):
            image.SeriesInstanceUID = f"2.25.{number + 1}"
            (folder / str(number)).mkdir(parents=True, exist_ok=True)
            image.save_as(folder / str(number) / f"{index}.dcm")
    return folder


def zoo_seconds(root: Path, python: Path, series: Path) -> tuple[float, float]:
    """Its whole process, and that less its start-up. Weights do not change its time, so it may have none."""
    options = (
        "--whether_raw_luna16",
        True,
        "--load_pretrain",
        (root / "models" / "model.pt").is_file(),
        "--output_dir",
        ".",
    )
    idle, busy = (
        cost(bundle(root, "inference.json", *options, "--test_datalist", scans), python=python, PYTHONPATH=str(root))
        for scans in ([], [{"image": str(series)}])
    )
    print(f"zoo bundle: {busy}, of which start-up {idle.median:.1f} s")
    return busy.median, busy.median - idle.median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", type=Path)
    parser.add_argument("--zoo", type=Path, help="your copy of the bundle lung_nodule_ct_detection")
    parser.add_argument("--zoo-python", type=Path, help="the Python of an environment for it, with torchvision")
    parser.add_argument("--further", type=int, default=9)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", default="auto")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        batch = copies(given.series, Path(temporary), given.further + 1)
        zoo = zoo_seconds(given.zoo.absolute(), given.zoo_python.absolute(), batch / "0") if given.zoo else None
        print(f"import monai.bundle: {cost(['-c', 'import monai.bundle'], given.repeats)}")
        for outputs in ("tables,masks", "all"):
            options = ("--outputs", outputs, "--precision", given.precision)
            one, many = (cost(detect(scans, *options), given.repeats) for scans in (batch / "0", batch))
            further = [(seconds - one.median) / given.further for seconds in sorted(many.seconds)]
            each = (many.median - one.median) / given.further
            print(f"{outputs}: one scan {one}")
            print(f"  each further {each:.2f} s ({further[0]:.2f} to {further[-1]:.2f}), {many.gigabytes:.2f} GB")
            if zoo:
                print(f"  times faster: whole process {zoo[0] / one.median:.0f}, each further {zoo[1] / each:.0f}")


if __name__ == "__main__":
    main()
