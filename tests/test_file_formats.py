"""Valid but unusual encodings of a scan give its exact voxels, and damaged ones raise an error."""

import bz2
import gzip
import unicodedata
import zlib

import imagecodecs
import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom import encaps, uid
from support import around_nodule, rows, save, save_with_itk, slices_of, write_series
from test_reading import assert_same, tagged, without

from data_prep.reading.discovery import discover, read_scan
from data_prep.reading.volume_files import read_layered_file, read_volume_file
from data_prep.volume import Volume
from nodule_cad import InputError
from nodule_cad.cli import main

DETACHED_SUFFIXES = [".mhd", ".nhdr"]


@pytest.fixture(scope="module")
def crop(phantom):
    return around_nodule(phantom, reach_mm=16)


def write_detached(volume, header_path, data_field, data_files, extra_lines=(), encoding="utf-8"):
    """Write a detached header whose data file field is `data_field`, and `data_files` as {name: bytes}."""
    header_path.parent.mkdir(parents=True, exist_ok=True)
    steps, origin = volume.grid.kji_to_lps[:3, 2::-1].T, volume.grid.kji_to_lps[:3, 3]
    sizes = " ".join(map(str, volume.grid.shape[::-1]))
    if header_path.suffix == ".mhd":
        lines = ["ObjectType = Image", "NDims = 3", f"DimSize = {sizes}", "ElementType = MET_SHORT"]
        lines += ["Offset = {} {} {}".format(*origin), "ElementSpacing = {} {} {}".format(*np.diag(steps))]
        lines += [*extra_lines, f"ElementDataFile = {data_field}"]
    else:
        lines = ["NRRD0004", "type: short", "dimension: 3", "space: left-posterior-superior", f"sizes: {sizes}"]
        lines += ["space directions: " + " ".join("({},{},{})".format(*step) for step in steps)]
        lines += ["space origin: ({},{},{})".format(*origin), "endian: little", "encoding: raw"]
        lines += [*extra_lines, f"data file: {data_field}"]
    header_path.write_bytes("\n".join([*lines, ""]).encode(encoding))
    for name, data in data_files.items():
        (header_path.parent / name).write_bytes(data)
    return header_path


@pytest.mark.parametrize("suffix", DETACHED_SUFFIXES)
@pytest.mark.parametrize(
    "stem",
    ["p1b 50% exhale", "100%", "a%20b", "50%d 1 2 3", "%s%n", "LIST", "LISTER 2", "LOCAL", "Müller 肺", "a=b: c"],
)
def test_data_file_name_is_read_literally(stem, suffix, crop, tmp_path):
    directory, data_files = tmp_path / stem, {f"{stem}.raw": crop.numpy().tobytes()}
    assert_same(write_detached(crop, directory / f"{stem}{suffix}", f"{stem}.raw", data_files), crop)
    assert not discover(directory).skipped
    (directory / f"{stem}.raw").unlink()
    with pytest.raises(InputError, match="is missing"):
        read_scan(directory)


@pytest.mark.parametrize("suffix", DETACHED_SUFFIXES)
@pytest.mark.parametrize(("stem", "encoding"), [("Müller", "cp1252"), ("肺部", "gbk"), ("Müller", "utf-8")])
def test_data_file_name_in_another_encoding_is_resolved(stem, encoding, suffix, crop, tmp_path):
    name_on_disk = unicodedata.normalize("NFD" if encoding == "utf-8" else "NFC", f"{stem}.raw")
    data_files = {name_on_disk: crop.numpy().tobytes()}
    assert_same(write_detached(crop, tmp_path / f"a{suffix}", f"{stem}.raw", data_files, encoding=encoding), crop)


def test_percent_sign_does_not_return_the_preceding_scans_nodule(crop, tmp_path):
    erased = crop.numpy().copy()
    erased[tuple(slice(size // 6, size - size // 6) for size in erased.shape)] = -850
    for stem, hu in {"p1a": crop.numpy(), "p1b 50% exhale": erased}.items():
        write_detached(crop, tmp_path / "in" / f"{stem}.mhd", f"{stem}.raw", {f"{stem}.raw": hu.tobytes()})
    options = ["--search-region", "whole", "--outputs", "tables"]
    assert main(["detect", str(tmp_path / "in"), "-o", str(tmp_path / "out"), *options]) == 0
    assert [row["status"] for row in rows(tmp_path / "out" / "scans.csv")] == ["ok", "ok"]
    assert [row["seriesuid"] for row in rows(tmp_path / "out" / "findings.csv")] == ["p1a"]


@pytest.mark.parametrize("suffix", DETACHED_SUFFIXES)
@pytest.mark.parametrize("form", ["list", "pattern"])
def test_one_data_file_per_slice(form, suffix, crop, tmp_path):
    data_files = {f"50% s{index + 1:03}.raw": plane.tobytes() for index, plane in enumerate(crop.numpy())}
    field = "\n".join(["LIST", *data_files]) if form == "list" else f"50%% s%03d.raw 1 {len(data_files)} 1"
    header_path = write_detached(crop, tmp_path / f"a{suffix}", field, data_files)
    assert_same(header_path, crop)
    (source,) = discover(tmp_path).sources
    fingerprint = source.fingerprint()
    (tmp_path / "50% s007.raw").write_bytes(data_files["50% s007.raw"][:-2])
    assert source.fingerprint() != fingerprint
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_scan(header_path)
    write_detached(crop, header_path, "\n".join(["LIST", *list(data_files)[:3]]), {})
    with pytest.raises(InputError, match="lists 3 data files"):
        read_scan(header_path)


def encode_as_text(hu):
    return " ".join(map(str, hu.ravel())).encode()


STORAGE = [
    (".mhd", ["BinaryDataByteOrderMSB = True"], lambda hu: hu.byteswap().tobytes()),
    (".mhd", ["ElementByteOrderMSB = True"], lambda hu: hu.byteswap().tobytes()),
    (".mhd", ["HeaderSize = 7"], lambda hu: bytes(7) + hu.tobytes()),
    (".mhd", ["HeaderSize = -1"], lambda hu: bytes(7) + hu.tobytes()),
    (".mhd", ["CompressedData = True"], lambda hu: zlib.compress(hu.tobytes())),
    (".mhd", ["BinaryData = False"], encode_as_text),
    (".nhdr", ["endian: big"], lambda hu: hu.byteswap().tobytes()),
    (".nhdr", ["line skip: 2", "byte skip: 3"], lambda hu: b"a\nb\nccc" + hu.tobytes()),
    (".nhdr", ["encoding: gzip", "byte skip: 352"], lambda hu: gzip.compress(bytes(352) + hu.tobytes())),
    (".nhdr", ["encoding: gzip", "byte skip: -1"], lambda hu: gzip.compress(bytes(352) + hu.tobytes())),
    (".nhdr", ["encoding: bzip2"], lambda hu: bz2.compress(hu.tobytes())),
    (".nhdr", ["encoding: hex"], lambda hu: hu.tobytes().hex("\n", 35).encode()),
    (".nhdr", ["encoding: ascii"], encode_as_text),
    (".nhdr", ["# data file: b.raw", "encoding:=custom", "space:=custom"], np.ndarray.tobytes),
]


@pytest.mark.parametrize(("suffix", "lines", "encode"), STORAGE, ids=[" ".join(lines) for _, lines, _ in STORAGE])
def test_storage_options_are_decoded_and_truncation_is_detected(suffix, lines, encode, crop, tmp_path):
    data = encode(crop.numpy())
    header_path = write_detached(crop, tmp_path / f"a{suffix}", "a.raw", {"a.raw": data}, lines)
    assert_same(header_path, crop)
    for length in (0, 1, len(data) // 2, len(data) - 12):
        (tmp_path / "a.raw").write_bytes(data[:length])
        with pytest.raises(InputError, match="truncated or corrupt"):
            read_scan(header_path)


@pytest.mark.parametrize("suffix", [".mha", ".mhd", ".nrrd", ".nhdr"])
def test_every_voxel_type_that_itk_writes_is_read_back(suffix, crop, tmp_path):
    rng = np.random.default_rng(0)
    for index, dtype in enumerate((np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.float32, np.float64)):
        limits = np.iinfo(dtype if np.dtype(dtype).kind != "f" else np.int16)
        expected = rng.integers(limits.min, limits.max, crop.grid.shape).astype(dtype)
        volume = Volume(crop.data.new_tensor(expected.astype(float), dtype=float), crop.grid)
        path = save_with_itk(volume, tmp_path / f"{index}{suffix}", dtype, compression=bool(index % 2))
        assert np.array_equal(read_volume_file(path)[0], expected)


@pytest.mark.parametrize("channel_axis", [0, 3])
def test_nrrd_layers_are_read_from_either_end(channel_axis, tmp_path):
    expected = np.arange(2 * 3 * 4 * 5, dtype=np.uint8).reshape(2, 3, 4, 5)
    axes = [("5", "domain", "(1,0,0)"), ("4", "domain", "(0,2,0)"), ("3", "domain", "(0,0,3)")]
    axes.insert(channel_axis, ("2", "list", "none"))
    sizes, kinds, directions = map(" ".join, zip(*axes, strict=True))
    header = "NRRD0004\ntype: uchar\ndimension: 4\nspace: left-posterior-superior\nencoding: raw\n"
    header += f"sizes: {sizes}\nkinds: {kinds}\nspace directions: {directions}\nspace origin: (1,2,3)\n\n"
    (tmp_path / "a.nrrd").write_bytes(header.encode() + np.moveaxis(expected, 0, 3 - channel_axis).tobytes())
    values, grid = read_layered_file(tmp_path / "a.nrrd")
    assert np.array_equal(values, expected) and grid.spacing_kji_mm.tolist() == [3, 2, 1]


NIFTI_FIELDS = [
    {"vox_offset": 0},
    {"xyzt_units": 2 + 56},
    {"scl_slope": 1, "scl_inter": np.nan},
    {"qform_code": 1, "srow_x": 0, "srow_y": 0, "srow_z": 0},
    {"sform_code": 1, "qform_code": 1, **dict.fromkeys(("quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"), 0)},
]


@pytest.mark.parametrize("fields", NIFTI_FIELDS, ids=str)
def test_unset_nifti_fields_are_ignored(fields, crop, tmp_path):
    content = save(crop, tmp_path / "a.nii").read_bytes()
    header = nib.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    (tmp_path / "a.nii").write_bytes(header.binaryblock + content[348:])
    assert_same(tmp_path / "a.nii", crop)


def test_nifti_compression_and_version_are_detected_by_content(crop, tmp_path):
    assert_same(save(crop, tmp_path / "a.nii").rename(tmp_path / "plain.nii.gz"), crop)
    assert_same(save(crop, tmp_path / "a.nii.gz").rename(tmp_path / "compressed.nii"), crop)
    nib.save(nib.Nifti2Image(crop.numpy().T, crop.grid.ijk_to_ras), tmp_path / "version2.nii.gz")
    assert_same(tmp_path / "version2.nii.gz", crop)


def write_with_syntax(images, directory, syntax, encode_frame, *, is_encapsulated=True):
    directory.mkdir(exist_ok=True)
    for index, image in enumerate(images):
        frame = encode_frame(image.pixel_array)
        image.PixelData = encaps.encapsulate([frame]) if is_encapsulated else frame
        image["PixelData"].VR, image["PixelData"].is_undefined_length = "OB", is_encapsulated
        image.preamble, image.file_meta.TransferSyntaxUID = bytes(128), "9" * len(syntax)
        path = directory / f"{index}.dcm"
        pydicom.dcmwrite(path, image, implicit_vr=False, little_endian=True, force_encoding=True)
        path.write_bytes(
            path.read_bytes().replace(b"9" * len(syntax), syntax.encode(), 1)
        )  # pydicom would validate it.
    return directory


SYNTAXES = {
    "encapsulated uncompressed": ("1.2.840.10008.1.2.1.98", np.ndarray.tobytes, True),
    "deflated frames": ("1.2.840.10008.1.2.8.1", lambda hu: zlib.compress(hu.tobytes(), wbits=-15), True),
    "JPEG XL": ("1.2.840.10008.1.2.4.110", lambda hu: imagecodecs.jpegxl_encode(hu.view("u2"), lossless=True), True),
    "GE big-endian pixels": ("1.2.840.113619.5.2", lambda hu: hu.byteswap().tobytes(), False),
    "decompressed without updating the syntax": (str(uid.JPEGLosslessSV1), np.ndarray.tobytes, False),
}


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
@pytest.mark.parametrize(("syntax", "encode_frame", "is_encapsulated"), SYNTAXES.values(), ids=SYNTAXES)
def test_transfer_syntax_is_decoded_and_truncation_is_detected(syntax, encode_frame, is_encapsulated, crop, tmp_path):
    assert_same(
        write_with_syntax(slices_of(crop), tmp_path, syntax, encode_frame, is_encapsulated=is_encapsulated), crop
    )
    write_with_syntax(
        slices_of(crop), tmp_path, syntax, lambda hu: encode_frame(hu)[:-40], is_encapsulated=is_encapsulated
    )
    with pytest.raises(InputError, match="corrupt") as error:
        read_scan(tmp_path)
    assert "private" not in str(error.value)


def set_acquisition_numbers(images):
    for image in images[5:10]:
        image.AcquisitionNumber = 2
    return images


HEADER_CHANGES = {
    **{
        f"no {keyword}": without(keyword)
        for keyword in ("RescaleIntercept", "PhotometricInterpretation", "SamplesPerPixel", "BitsStored")
    },
    "one PixelSpacing value": tagged(PixelSpacing=1.25),
    "misspelt RescaleType": tagged(RescaleType="Houndsfield Unit"),
    "recurring AcquisitionNumber": set_acquisition_numbers,
}


@pytest.mark.parametrize("change", HEADER_CHANGES.values(), ids=HEADER_CHANGES)
def test_dicom_header_that_itk_accepts_is_read(change, crop, tmp_path):
    assert_same(write_series(change(slices_of(crop)), tmp_path), crop)
