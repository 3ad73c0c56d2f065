"""Series as scanners, exporters and anonymisers leave them give the clean series' result, or say why they cannot."""

import copy
import importlib.util
import re
import shutil
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from support import LIDC_NODULES, SHARED, around_nodule, as_enhanced, nearest, slices_of, write_series
from test_outputs import tool
from test_reading import assert_same, tagged

from data_prep.reading.discovery import discover, read_scan
from nodule_cad import InputError

QUIRKS = (
    "padding_above_the_range",
    "reference_image_in_series",
    "two_acquisitions_share_one_slice",
    "two_slice_steps",
    "comma_in_pixel_spacing",
    "comma_in_slice_thickness",
    "empty_series_uid",
    "word_in_uids",
    "secondary_capture_series",
    "philips_private_syntax",
    "enhanced_with_one_frame_a_file",
)


@pytest.fixture(scope="module")
def piece(phantom):
    return around_nodule(phantom, reach_mm=30)


def write_as_is(images, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        image.preamble = bytes(128)
        pydicom.dcmwrite(folder / f"{index:03}.dcm", image, implicit_vr=False, little_endian=True, force_encoding=True)
    return folder


def written(vr, keywords, spell):
    """Each tag as raw bytes, which `spell` makes from its values and the slice's number."""

    def change(images):
        for index, image in enumerate(images):
            for keyword in keywords:
                value = spell(np.atleast_1d(image.get(keyword)).tolist(), index)
                value = value if isinstance(value, bytes) else value.encode() + b" " * (len(value) % 2)
                image[Tag(keyword)] = RawDataElement(Tag(keyword), vr, len(value), value, 0, False, True)
            image.set_original_encoding(False, True, image._character_set)
        return images

    return change


def another(image, **tags):
    image = copy.deepcopy(image)
    image.update({"SOPInstanceUID": uid.generate_uid(), **tags})
    return image


def overlapping_runs(images):
    second = [another(image, AcquisitionNumber=2) for image in images[8:]]
    for image in second[:3]:
        image.PixelData = (image.pixel_array + 5).tobytes()
    return [another(image, AcquisitionNumber=1) for image in images[:11]] + second


def on_some(change):
    return lambda images: images[:10] + change(images[10:14]) + images[14:]


NUMBERS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness", "RescaleSlope")
UIDS = ("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID")
ODD = {
    "decimal commas": written("DS", NUMBERS, lambda values, _: "\\".join(f"{v:.3f}" for v in values).replace(".", ",")),
    "commas between numbers": written("DS", NUMBERS, lambda values, _: ",".join(f"{v:.3f}" for v in values)),
    "numbers as text": written("LO", (*NUMBERS, "Rows", "InstanceNumber"), lambda v, _: "\\".join(map(str, v))),
    "numbers as binary": written("FD", NUMBERS, lambda values, _: np.array(values, "<f8").tobytes()),
    "words for unneeded numbers": written("DS", ("SliceThickness", "InstanceNumber"), lambda *_: "n/a"),
    "emptied UIDs": written("UI", UIDS, lambda *_: ""),
    "a word for UIDs": written("UI", (*UIDS, "SOPClassUID"), lambda *_: "ANON"),
    "hashed UIDs": written("UI", UIDS, lambda values, _: values[0][-20:].encode().hex()),
    "UIDs that differ by slice": written("UI", UIDS, lambda _, index: f"1.2.{1000 + index}"),
    "some series UIDs emptied": on_some(written("UI", UIDS[1:2], lambda *_: "")),
    "classes that differ by slice": on_some(tagged(SOPClassUID=uid.SecondaryCaptureImageStorage)),
    "runs that overlap": overlapping_runs,
    "a stray of another spacing": lambda images: [another(images[3], PixelSpacing=[2, 2]), *images],
    "a stray of another plane": lambda images: [
        *images,
        another(images[3], ImageOrientationPatient=[0, 1, 0, 0, 0, 1]),
    ],
    "enhanced in two files": lambda images: as_enhanced(images[:15]) + as_enhanced(images[15:]),
}


def referenced_images(path):
    found = {item.value for item in pydicom.dcmread(path).iterall() if item.keyword == "ReferencedSOPInstanceUID"}
    return found - {pydicom.dcmread(path.with_name("seg.dcm")).SOPInstanceUID}


def assert_valid_dicom(folder, images):
    for name in ("seg.dcm", "sr.dcm"):
        assert len(referenced_images(folder / name)) == images
        assert not re.findall("^Error.*", tool("dciodvfy", folder / name), re.MULTILINE)


@pytest.fixture(scope="module")
def clean(quick, piece, tmp_path_factory):
    return quick.detect(write_series(slices_of(piece), tmp_path_factory.mktemp("clean"))).findings


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
@pytest.mark.parametrize(("name", "change"), ODD.items(), ids=ODD)
def test_an_odd_series_gives_the_clean_findings_and_valid_dicom(name, change, quick, piece, clean, tmp_path):
    images = change(slices_of(piece))
    outcome, *skipped = quick.run(write_as_is(images, tmp_path / "in"), tmp_path / "out", outputs="dicom")
    assert (outcome.status, len(skipped)) == ("ok", "stray" in name), outcome.message
    assert [(f.center_lps_mm, f.volume_mm3) for f in outcome.result.findings] == [
        (f.center_lps_mm, f.volume_mm3) for f in clean
    ]
    assert_valid_dicom(tmp_path / "out" / outcome.seriesuid, len(images) - len(skipped))


@pytest.fixture(scope="module")
def lidc_slab(lidc_folder, tmp_path_factory):
    """The slices of LIDC-IDRI-0003 about its nodules, which all lie in the upper two thirds."""
    folder = tmp_path_factory.mktemp("slab")
    for path in lidc_folder.glob("*.dcm"):
        if -240 < pydicom.dcmread(path, stop_before_pixels=True).ImagePositionPatient[2] < -150:
            shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="module")
def slab_findings(detector, lidc_slab):
    return detector.detect(lidc_slab).findings


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
@pytest.mark.parametrize("quirk", QUIRKS)
def test_each_reported_quirk_on_real_ct(quirk, tables, detector, lidc_slab, slab_findings, tmp_path):
    specification = importlib.util.spec_from_file_location("quirks", SHARED / "quirks.py")
    specification.loader.exec_module(quirks := importlib.util.module_from_spec(specification))
    folder = getattr(quirks, quirk)(lidc_slab, tmp_path / "in")
    outcome, *skipped = detector.run(folder, tmp_path / "out", outputs="dicom")
    assert outcome.status == "ok", outcome.message
    for place, _ in LIDC_NODULES:
        ours, expected = (nearest(findings, place) for findings in (outcome.result.findings, slab_findings))
        assert (*ours.center_lps_mm, ours.diameter_mm) == pytest.approx(
            (*expected.center_lps_mm, expected.diameter_mm), abs=0.2
        )
    assert_valid_dicom(tmp_path / "out" / outcome.seriesuid, len(list(folder.iterdir())) - len(skipped))


@pytest.mark.parametrize(("stored", "limit"), [(63536, None), (60000, 64000), (1024, None)])
def test_declared_padding_is_air_and_tissue_of_that_value_is_not(stored, limit, piece, tmp_path):
    images, expected = slices_of(piece), piece.numpy().copy()
    expected[:, 20, 20], expected[:, :, :3], expected[:, :, 3] = 0, -1024, -900
    for image, hu in zip(images, expected, strict=True):
        values = (hu + 1024).astype(np.uint16)
        values[:, :3] = stored if limit is None else stored + 7
        image.set_pixel_data(values, "MONOCHROME2", 16)
        image.RescaleIntercept = -1024
        image.add_new("PixelPaddingValue", "US", stored)
        if limit:
            image.add_new("PixelPaddingRangeLimit", "US", limit)
    assert np.array_equal(read_scan(write_series(images, tmp_path)).volume.numpy(), expected)


def numbered(images):
    for number, image in enumerate(images):
        image.InstanceNumber = number
    return images


def test_two_slice_steps_keep_the_fine_slices_and_count_as_the_coarser(piece, tmp_path):
    images = slices_of(piece)
    scan = read_scan(write_series(numbered(images[:12:2] + images[12:]), tmp_path))
    assert scan.volume.grid.kji_to_lps == pytest.approx(piece.grid.kji_to_lps)
    assert np.array_equal(scan.volume.numpy()[12:], piece.numpy()[12:]) and scan.slice_mm == 4


def offset_copy(images, **tags):
    places = (np.add(image.ImagePositionPatient, (0, 0, 1)).tolist() for image in images)
    return [another(image, ImagePositionPatient=place, **tags) for image, place in zip(images, places, strict=True)]


def breathing_in_turns(images):
    for image in images[::2]:
        image.PixelData = np.roll(image.pixel_array, 6, axis=0).tobytes()
    return images


NOT_ONE_STACK = {
    "every second slice of a part lost": (lambda images: images[:12:2] + images[12:], "slices are missing"),
    "a gap that was renumbered": (lambda images: numbered(images[:9] + images[10:]), "slices are missing"),
    "a stray in place of a slice": (
        lambda images: [*images[:9], another(images[9], PixelSpacing=[2, 2]), *images[10:]],
        "slices are missing",
    ),
    "numbered acquisitions": (lambda images: images + offset_copy(images, AcquisitionNumber=2), "several acquisitions"),
    "unnumbered acquisitions": (lambda images: numbered(images + offset_copy(images)), "alternate between two"),
    "acquisitions that only the voxels show": (breathing_in_turns, "alternate between two"),
    "two patients": (on_some(tagged(PatientID="P2")), "several patients"),
    "a slope that is no number": (written("DS", ["RescaleSlope"], lambda *_: "one"), "RescaleSlope is not a number"),
}


@pytest.mark.parametrize(("change", "cause"), NOT_ONE_STACK.values(), ids=NOT_ONE_STACK)
def test_what_is_not_one_whole_stack_is_refused(change, cause, piece, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_scan(write_as_is(change(slices_of(piece)), tmp_path))


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
@pytest.mark.parametrize("word", ["", "removed"])
def test_patients_whose_uids_were_wiped_stay_apart(word, quick, phantom, tmp_path):
    for index, name in enumerate(("a", "b")):
        images = written("UI", UIDS, lambda *_: word)(slices_of(around_nodule(phantom, index)))
        write_as_is(images, tmp_path / "in" / name / "DICOM")
    outcomes = quick.run(tmp_path / "in", tmp_path / "out", outputs="dicom")
    assert [round(outcome.result.findings[0].diameter_mm) for outcome in outcomes] == [14, 9]
    assert len({pydicom.dcmread(path).StudyInstanceUID for path in tmp_path.glob("out/*/seg.dcm")}) == 2


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "MINIP"]},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]},
        {"ImageType": ["DERIVED", "PRIMARY", "VOLUME", "MIN_IP"]},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]},
        {"SeriesDescription": "Lung MinIP 8mm"},
        {"SeriesDescription": "DE Iodine map"},
        {"DerivationDescription": "Maximum intensity projection"},
        {"RescaleType": "MGML"},
    ],
    ids=str,
)
def test_projections_and_material_maps_are_not_searched(tags, piece, tmp_path):
    inventory = discover(write_series(slices_of(piece, **tags), tmp_path))
    assert not inventory.sources and "not CT to search" in inventory.skipped[0].reason


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED", "AVERAGE"]},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "VMI"], "RescaleType": "HU"},
        {"SeriesDescription": "Chest w/ MIPs, Omipaque"},
    ],
    ids=str,
)
def test_plain_ct_under_a_similar_name_is_read(tags, piece, tmp_path):
    assert_same(write_series(slices_of(piece, **tags), tmp_path), piece)


@pytest.mark.parametrize("how", ["flag", "syntax"])
def test_lossy_compression_is_warned_about_and_the_seg_admits_it(how, quick, piece, tmp_path):
    images = slices_of(piece, LossyImageCompression="00")
    if how == "flag":
        images[-1].LossyImageCompression = "01"
    for image in images if how == "syntax" else ():
        image.compress(uid.JPEG2000, j2k_cr=[2])
    (outcome,) = quick.run(write_series(images, tmp_path / "in"), tmp_path / "out", outputs="dicom")
    assert "lossy compression" in outcome.message
    assert pydicom.dcmread(tmp_path / "out" / outcome.seriesuid / "seg.dcm").LossyImageCompression == "01"


@pytest.mark.parametrize("kind", ["gztar", "tar", "xztar"])
def test_a_tar_archive_of_a_series(kind, piece, tmp_path):
    write_series(slices_of(piece), tmp_path / "series" / "inner")
    assert_same(tmp_path / shutil.make_archive(tmp_path / "scan", kind, tmp_path / "series"), piece)


def test_a_damaged_tar_archive_is_refused(piece, tmp_path):
    with tarfile.open(file := tmp_path / "scan.tgz", "w:gz") as archive:
        archive.add(write_series(slices_of(piece), tmp_path / "series"), "series")
    whole = file.read_bytes()
    for damaged in (whole[:-3000], whole[: len(whole) // 2].ljust(len(whole), b"\0"), whole[:-8] + bytes(8)):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match="truncated or corrupt"):
            read_scan(file)


def test_a_zips_members_are_sorted_without_unpacking_them(piece, tmp_path):
    first, *_ = files = sorted(write_series(slices_of(piece), tmp_path / "series").iterdir())
    with zipfile.ZipFile(tmp_path / "scan.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in files:
            archive.write(file, f"series/{file.name}")
        archive.writestr("video.bin", bytes(100_000_000))
        archive.writestr("other/swollen.dcm", first.read_bytes() + bytes(100_000_000))
    tracemalloc.start()
    swollen, series = discover(tmp_path / "scan.zip").sources
    shape, (_, peak) = series.read().volume.grid.shape, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert shape == piece.grid.shape and "past the limit" in swollen.refusal and peak < 20_000_000
