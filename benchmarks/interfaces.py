"""Each way in, as a whole process, on one DICOM series."""

import argparse
import tempfile
from pathlib import Path

import pydicom
from processes import bundle, cost, detect

from data_prep.phantom import breathed
from data_prep.reading.discovery import find_one, read_scan
from data_prep.writing import write_nifti
from nodule_cad.store.layout import BUNDLES, find_bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", type=Path)
    series = parser.parse_args().series.absolute()
    with tempfile.TemporaryDirectory() as temporary:
        folder, volume = Path(temporary), read_scan(series).volume
        write_nifti(volume.numpy(), volume.grid, folder / "scan.nii.gz")
        write_nifti(breathed(volume).numpy(), volume.grid, folder / "prior.nii.gz")
        (folder / "compressed").mkdir()
        for index, file in enumerate(find_one(series).files):
            (image := pydicom.dcmread(file.path)).compress(pydicom.uid.JPEGLSLossless)
            image.save_as(folder / "compressed" / f"{index}.dcm")
        runs = {name: bundle(find_bundle(name), "inference.json", "--dataset_dir", series) for name in BUNDLES}
        runs |= {
            "nodule-cad detect": detect(series),
            "Python API": ["-c", "import sys, nodule_cad; nodule_cad.detect(sys.argv[1])", series],
            ".nii.gz": detect(folder / "scan.nii.gz"),
            "JPEG-LS": detect(folder / "compressed"),
            "follow-up": detect(series, "--prior", folder / "prior.nii.gz", "--prior-date", "1990-01-01"),
        }
        for name, arguments in runs.items():
            print(f"{name}: {cost(arguments)}", flush=True)


if __name__ == "__main__":
    main()
