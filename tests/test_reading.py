"""However a scan is stored, it is read as the same voxels in the same place, or refused with the cause."""

import itertools
import shutil
import subprocess
import zipfile

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
from pydicom import uid
from support import around_nodule, as_enhanced, as_scan, assert_at, save, save_with_itk, slices_of, write_series

from data_prep.geometry import Grid
from data_prep.reading.discovery import discover, read_scan
from data_prep.volume import Volume
from nodule_cad import InputError

FLIP = slice(None, None, -1)


@pytest.fixture(scope="module")
def piece(phantom):
    return around_nodule(phantom, reach_mm=16)


def turned(volume, order=(0, 1, 2), flips=()):
    grid = volume.grid.crop(tuple(FLIP if axis in flips else slice(None) for axis in range(3)))
    data = volume.data.flip(flips).permute(order).contiguous()
    return Volume(data, Grid(tuple(data.shape), grid.kji_to_lps[:, [*order, 3]]))


def assert_same(path, volume, atol=0.01):
    read = read_scan(path).volume
    assert read.grid.bounds_lps_mm == pytest.approx(volume.grid.bounds_lps_mm, abs=0.01)
    torch.testing.assert_close(read.resample(volume.grid), volume.data.float(), atol=atol, rtol=0)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".mhd", ".nrrd"])
def test_volume_files_in_any_axis_order(piece, tmp_path, suffix):
    for n, order in enumerate(itertools.permutations(range(3))):
        stored, path = turned(piece, order, [axis for axis in range(3) if n + 1 >> axis & 1]), tmp_path / f"{n}{suffix}"
        assert_same(
            save(stored, path) if "nii" in suffix else save_with_itk(stored, path, (np.int16, np.float32)[n % 2]), piece
        )


def test_floats_with_a_trailing_axis(piece, tmp_path):
    nib.save(nib.Nifti1Image(piece.numpy().T[..., None].astype(np.float64), piece.grid.ijk_to_ras), tmp_path / "a.nii")
    assert_same(tmp_path / "a.nii", piece)


def shuffled(images):
    for image, number in zip(images, np.random.default_rng(0).permutation(len(images)), strict=True):
        image.InstanceNumber = number
    return [images[index] for index in np.random.default_rng(1).permutation(len(images))]


def unsigned_with_varying_rescale(images):
    for index, image in enumerate(images):
        slope, intercept = (1, 0.5)[index % 2], -1024 - 10 * index
        image.set_pixel_data(((image.pixel_array - intercept) / slope).astype(np.uint16), "MONOCHROME2", 16)
        image.RescaleSlope, image.RescaleIntercept = slope, intercept
    return images


def stripped(images):
    for image, keyword in itertools.product(
        images, ("PatientID", "PatientName", "PatientBirthDate", "StudyDate", "InstanceNumber")
    ):
        del image[keyword]
    return images


def compressed(syntax):
    def change(images):
        for image in images:
            image.compress(syntax)
        return images

    return change


def deflated(images):
    for image in images:
        image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    return images


STORED = {
    "shuffled": shuffled,
    "descending": lambda images: images[::-1],
    "rescaled": unsigned_with_varying_rescale,
    "repeated": lambda images: images + images[3:7],
    "stripped": stripped,
    "rle": compressed(uid.RLELossless),
    "jpeg-ls": compressed(uid.JPEGLSLossless),
    "jpeg 2000": compressed(uid.JPEG2000Lossless),
    "deflated": deflated,
    "enhanced": lambda images: as_enhanced(shuffled(images)),
}


@pytest.mark.parametrize("change", STORED.values(), ids=STORED)
def test_dicom_as_hospitals_store_it(phantom, tmp_path, change):
    volume = around_nodule(phantom)
    assert_same(write_series(change(slices_of(volume)), tmp_path / "Röntgen 1" / "007", "IM{}"), volume)


@pytest.mark.skipif(not shutil.which("dcmcjpeg"), reason="needs dcmtk")
def test_jpeg_lossless(piece, tmp_path):
    for file in write_series(slices_of(piece), tmp_path).iterdir():
        subprocess.run(["dcmcjpeg", file, file], check=True)
    assert pydicom.dcmread(file).file_meta.TransferSyntaxUID == uid.JPEGLosslessSV1
    assert_same(tmp_path, piece)


@pytest.mark.skipif(not shutil.which("dcmcjpeg"), reason="needs dcmtk")
@pytest.mark.parametrize("program", ["dcmcjpeg", "dcmcjpls"])
def test_a_compressed_slice_that_ends_in_zeros_is_refused(program, piece, tmp_path):
    file = next(write_series(slices_of(piece), tmp_path).iterdir())
    subprocess.run([program, file, file], check=True)
    whole = file.read_bytes()
    file.write_bytes(whole[:-208] + bytes(200) + whole[-8:])
    with pytest.raises(InputError, match="is corrupt"):
        read_scan(tmp_path)


def test_a_zip_of_a_series(piece, tmp_path):
    write_series(slices_of(piece), tmp_path / "series" / "inner")
    assert_same(tmp_path / shutil.make_archive(tmp_path / "scan", "zip", tmp_path / "series"), piece)


@pytest.mark.parametrize("padding", [-2000, -3024])
def test_padding_is_air(piece, tmp_path, padding):
    padded, air = (
        Volume(piece.data.index_fill(2, torch.tensor([0, 1]), value), piece.grid) for value in (padding, -1024)
    )
    assert_same(write_series(slices_of(padded), tmp_path), air)


@pytest.mark.parametrize(
    ("order", "flips"),
    [((0, 1, 2), (0, 2)), ((0, 1, 2), (1, 2)), ((2, 0, 1), (1,))],
    ids=["feet first", "prone", "sagittal"],
)
def test_findings_do_not_depend_on_the_patients_position(detector, phantom, phantom_result, tmp_path, order, flips):
    findings = detector.detect(write_series(slices_of(turned(phantom, order, flips)), tmp_path)).findings
    assert [(f.side, f.lung_rads) for f in findings] == [(f.side, f.lung_rads) for f in phantom_result.findings]
    assert_at([f.center_lps_mm for f in findings], [f.center_lps_mm for f in phantom_result.findings], 0.1)


def test_gantry_tilt_and_uneven_spacing_follow_the_true_positions(detector, phantom, phantom_result, tmp_path):
    images, tilt = [], np.radians(12)
    steps = [[0, 0, 2], [0, 1.25 * np.cos(tilt), 1.25 * np.sin(tilt)], [1.25, 0, 0]]
    for k in range(130):
        origin = phantom.grid.lps_from_kji([k - 20 + 0.15 * np.sin(k), 0, 0])
        grid = Grid.from_steps((1, *phantom.grid.shape[1:]), origin, steps)
        images += slices_of(Volume(phantom.resample(grid).short(), grid), SeriesInstanceUID="1.2.3")
    findings = detector.detect(write_series(images, tmp_path)).findings
    assert_at([f.center_lps_mm for f in findings], [f.center_lps_mm for f in phantom_result.findings], 0.5)


def without(keyword):
    def change(images):
        for image in images:
            del image[keyword]
        return images

    return change


def doubled(images):
    images[4].ImagePositionPatient = images[5].ImagePositionPatient
    return images


def tagged(**tags):
    return lambda images: [image for image in images if not image.update(tags)]


BAD_SERIES = {
    "slices are missing": lambda images: images[:5] + images[6:],
    "different slices at one position": doubled,
    "no RescaleIntercept": lambda images: (
        without("RescaleIntercept")(images[:3]) + unsigned_with_varying_rescale(images[3:])
    ),
    "not the Hounsfield units": lambda images: without("RescaleIntercept")(unsigned_with_varying_rescale(images)),
    "ImagePositionPatient is missing": without("ImagePositionPatient"),
    "PixelSpacing is not positive": tagged(PixelSpacing=[0, 0]),
    "single slice": lambda images: images[:1],
    "MR, not CT": tagged(Modality="MR", SOPClassUID=uid.MRImageStorage),
    "PET, not CT": tagged(Modality="PT", SOPClassUID=uid.PositronEmissionTomographyImageStorage),
    "past the limit": tagged(Rows=40_000, Columns=40_000),
}


@pytest.mark.parametrize(("cause", "change"), BAD_SERIES.items(), ids=BAD_SERIES)
def test_a_bad_series_is_refused(piece, tmp_path, cause, change):
    with pytest.raises(InputError, match=cause) as refusal:
        read_scan(write_series(change(slices_of(piece)), tmp_path))
    assert str(tmp_path) in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize("size", [0, 100, 200, 500, -50])
@pytest.mark.parametrize("index", [0, 7])
def test_a_truncated_slice_is_never_left_out_silently(piece, tmp_path, size, index):
    file = sorted(write_series(slices_of(piece), tmp_path).iterdir())[index]
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_scan(tmp_path)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mha", ".nrrd", ".zip"])
def test_a_truncated_file_is_refused(piece, tmp_path, suffix):
    file = tmp_path / f"scan{suffix}"
    if suffix == ".zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a", piece.numpy().tobytes())
    else:
        (save if "nii" in suffix else save_with_itk)(piece, file)
    file.write_bytes(file.read_bytes()[:-2000])
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_scan(file)


BAD_VALUES = {
    "0 to 1": (lambda hu: (hu + 1024) / 2000, "not the Hounsfield units"),
    "8-bit": (lambda hu: ((hu + 1024) / 8).astype(np.uint8), "not the Hounsfield units"),
    "no intercept": (lambda hu: hu + 1024, "not the Hounsfield units"),
    "NaN": (lambda hu: np.where(hu == hu.max(), np.nan, hu), "NaN"),
    "4D": (lambda hu: np.stack([hu, hu], axis=-1), "several volumes"),
}


@pytest.mark.parametrize(("change", "cause"), BAD_VALUES.values(), ids=BAD_VALUES)
def test_bad_values_are_refused(piece, tmp_path, change, cause):
    nib.save(nib.Nifti1Image(change(piece.numpy().T), piece.grid.ijk_to_ras), tmp_path / "a.nii")
    with pytest.raises(InputError, match=cause):
        read_scan(tmp_path / "a.nii")


def test_headers_are_checked_before_any_voxel_is_read(piece, tmp_path):
    nib.save(nib.Nifti1Image(piece.numpy().T, None), tmp_path / "nowhere.nii")
    header = nib.load(save(piece, tmp_path / "huge.nii")).header
    header.set_data_shape((30_000,) * 3)
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    (tmp_path / "empty").mkdir()
    for name, cause in {
        "nowhere.nii": "no usable geometry",
        "huge.nii": "past the limit",
        "empty": "is empty",
        "absent": "does not exist",
    }.items():
        with pytest.raises(InputError, match=cause):
            read_scan(tmp_path / name)


def test_a_scan_without_lungs_is_refused(detector, phantom):
    solid = phantom.data.masked_fill((phantom.data > -930) & (phantom.data < -100), 40)
    with pytest.raises(InputError, match="no lungs are in view"):
        detector.examine(as_scan(Volume(solid, phantom.grid)))


def test_a_tree_gives_each_volume_once_and_accounts_for_the_rest(piece, tmp_path):
    first, second = slices_of(piece), slices_of(piece)
    write_series(
        first + second + slices_of(piece, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1], tmp_path / "mixed"
    )
    write_series(first, tmp_path / "copy")
    write_series(slices_of(piece, SOPClassUID=uid.RTDoseStorage, Modality="RTDOSE")[:1], tmp_path / "rt")
    write_series(slices_of(piece, SOPClassUID=uid.SecondaryCaptureImageStorage)[:1], tmp_path / "dose")
    for name in ("a", "b"):
        save(piece, tmp_path / name / "scan.nii.gz")
    (tmp_path / "notes.xml").write_text("<a/>")
    (tmp_path / "loop").symlink_to(tmp_path)
    inventory = discover(tmp_path)
    assert len({source.id for source in inventory.sources}) == len(inventory.sources) == 4
    assert all(source.read().volume.grid.shape == piece.grid.shape for source in inventory.sources)
    reasons = ["a scout image", "a screen capture or dose report", "not a CT image (RT Dose Storage)", "not a scan"]
    assert sorted(item.reason for item in inventory.skipped) == reasons
