"""Building inputs, and running the product as users do."""

import csv
import json
import math
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import monai.bundle
import nibabel as nib
import numpy as np
import pydicom
import torch
from pydicom.dataset import FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from data_prep.geometry import cube_bounds
from data_prep.phantom import NODULES, chest_phantom, paint_ellipsoid
from data_prep.reading.scan import Scan
from data_prep.volume import Volume

ROOT = Path(__file__).resolve().parents[1]
BUNDLES = ROOT / "bundles"
SHARED = ROOT.parent / "shared"
HEADER = "seriesuid,coordX,coordY,coordZ,diameter_mm"
BRIEF = {"epochs": 1, "steps_per_epoch": 2, "validation_steps": 1, "batch_size": 2}
RELEASE = "dad6b06"  # What users stored with this commit must open in every later one.
WITHOUT_LOBES = "41891f8"  # The last with five bundles, and with version 2 of findings.json.

# Places in the phantom's lungs. Seen from the front, `behind` is hidden by `creeping`.
PLACES = {
    "creeping": (-82, 22, 28),
    "behind": (-77, -15, 31),
    "hiding": (76, 38, -24),
    "coming": (70, 10, 45),
    "vanishing": (-60, 45, -35),
    "pleural": (-119, 2, -20),
}

# LUNA16's three nodules in LIDC-IDRI-0003: centre in LPS and diameter.
LIDC_NODULES = [((72.3, 76.9, -190.5), 21.5), ((23.5, -47.6, -172.3), 8.8), ((-47.4, -30.2, -169.6), 12.8)]


def save(volume, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(volume.numpy().T, volume.grid.ijk_to_ras), path)
    return path


def save_with_itk(volume, path, dtype=np.int16, compression=False):
    import itk

    image, grid = itk.image_from_array(volume.numpy().astype(dtype)), volume.grid
    image.SetOrigin(grid.lps_from_kji([0, 0, 0]).tolist())
    image.SetSpacing(grid.spacing_kji_mm[::-1].tolist())
    image.SetDirection(itk.matrix_from_array((grid.kji_to_lps[:3, :3] / grid.spacing_kji_mm)[:, ::-1].copy()))
    itk.imwrite(image, str(path), compression=compression)
    return path


def table(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return str(path)


def listed(name, sign=1):
    return [f"{name},{sign * x},{sign * y},{z},{n.diameter_mm}" for n in NODULES for x, y, z in [n.center_lps_mm]]


def as_scan(volume, **fields):
    return Scan("test", volume, float(volume.grid.spacing_kji_mm.max()), **fields)


def around_nodule(phantom, index=0, reach_mm=24):
    return phantom.crop(phantom.grid.box_around(cube_bounds(NODULES[index].center_lps_mm, reach_mm)))


def slices_of(volume, **tags):
    """A CT series of the volume, one dataset a slice."""
    grid, series, study, frame = volume.grid, generate_uid(), generate_uid(), generate_uid()
    steps = grid.kji_to_lps[:3, :3] / grid.spacing_kji_mm
    datasets = []
    for k, plane in enumerate(volume.numpy()):
        image = pydicom.Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.update(
            {
                "SOPClassUID": CTImageStorage,
                "SOPInstanceUID": generate_uid(),
                "StudyInstanceUID": study,
                "SeriesInstanceUID": series,
                "FrameOfReferenceUID": frame,
                "Modality": "CT",
                "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
                "PatientID": "P1",
                "PatientName": "Secret^Name",
                "PatientBirthDate": "19510203",
                "StudyDate": "20240101",
                "InstanceNumber": k + 1,
                "ImagePositionPatient": grid.lps_from_kji([k, 0, 0]).round(4).tolist(),
                "ImageOrientationPatient": np.append(steps[:, 2], steps[:, 1]).round(8).tolist(),
                "PixelSpacing": grid.spacing_kji_mm[1:].round(6).tolist(),
                "SliceThickness": round(float(grid.spacing_kji_mm[0]), 4),
                "RescaleIntercept": 0,
                "RescaleSlope": 1,
            }
        )
        image.set_pixel_data(np.ascontiguousarray(plane), "MONOCHROME2", 16)
        image.update(tags)
        datasets.append(image)
    return datasets


@cache
def _empty_chest():
    return chest_phantom([], spacing_kji_mm=(2.0, 1.25, 1.25))


def chest_with(sizes, seed=0):
    """One person's chest, with solid nodules of these sizes at the named `PLACES`, and with noise of its own."""
    hu, grid = _empty_chest().data.float(), _empty_chest().grid
    for name, size in sizes.items():
        paint_ellipsoid(hu, grid, PLACES[name], size, 40)
    return Volume((hu + 10 * torch.randn(hu.shape, generator=torch.Generator().manual_seed(seed))).short(), grid)


def visit(volume, year, series=1, **tags):
    uids = {"StudyInstanceUID": f"1.2.{year}", "SeriesInstanceUID": f"1.2.{year}.{series}"}
    return slices_of(volume, **{"PatientID": "4711-id", "StudyDate": f"{year}0301", **uids, **tags})


def write_series(datasets, folder, name="{:03}.dcm"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, dataset in enumerate(datasets):
        dataset.save_as(folder / name.format(index), enforce_file_format=True)
    return folder


def as_enhanced(datasets):
    """The slices as one Enhanced CT file, in the order given."""

    def item(source, *keywords):
        made = pydicom.Dataset()
        made.update({keyword: source.get(keyword) for keyword in keywords})
        return [made]

    pixels, frames = np.stack([image.pixel_array for image in datasets]), []
    for image in datasets:
        frames.append(pydicom.Dataset())
        frames[-1].PlanePositionSequence = item(image, "ImagePositionPatient")
    whole, shared = datasets[0], pydicom.Dataset()
    shared.PlaneOrientationSequence = item(whole, "ImageOrientationPatient")
    shared.PixelMeasuresSequence = item(whole, "PixelSpacing", "SliceThickness")
    shared.PixelValueTransformationSequence = item(whole, "RescaleIntercept", "RescaleSlope")
    for keyword in (
        "ImagePositionPatient",
        "ImageOrientationPatient",
        "PixelSpacing",
        "RescaleIntercept",
        "RescaleSlope",
    ):
        del whole[keyword]
    whole.set_pixel_data(pixels, "MONOCHROME2", 16)
    whole.SOPClassUID = pydicom.uid.EnhancedCTImageStorage
    whole.SharedFunctionalGroupsSequence, whole.PerFrameFunctionalGroupsSequence = [shared], frames
    return [whole]


def contents(folder):
    """Every file that is meant to be shared, with its bytes."""
    files = (path for path in folder.rglob("*") if path.is_file() and ".nodule-cad" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(path.read_text())


def centers(table):
    return [[float(row[f"coord{axis}"]) for axis in "XYZ"] for row in table]


def nearest(findings, point):
    return min(findings, key=lambda finding: math.dist(finding.center_lps_mm, point))


def assert_at(points, expected, within_mm):
    """Each expected place has a point near it."""
    for place in expected:
        assert min((math.dist(point, place) for point in points), default=math.inf) < within_mm, (place, points)


def python(*arguments, cwd=ROOT, check=True, executable=sys.executable, **environment):
    done = subprocess.run(
        [executable, *map(str, arguments)], cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


def torchrun(*arguments, check=True):
    launcher = ("-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1")
    return python(*launcher, f"--master_port={free_port()}", *arguments, check=check, GLOO_SOCKET_IFNAME="lo")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_bundle(name, *configs, root=BUNDLES, **options):
    """As `python -m monai.bundle run`, but from Python."""
    files = [str(root / name / "configs" / config) for config in configs]
    given = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
    try:
        monai.bundle.run(bundle_root=str(root / name), config_file=files, **given)
    except RuntimeError as error:  # MONAI puts its own error around ours.
        raise error.__cause__ or error from None
