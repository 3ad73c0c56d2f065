"""`prepare` gives each scan its own labels, in the layouts of nnU-Net, MONAI Label, 3D Slicer and Decathlon lists."""

import gzip
import json
import random
import re
from pathlib import Path

import highdicom
import nibabel as nib
import numpy as np
import pytest
import torch
from pydicom.sr.codedict import codes
from support import HEADER, around_nodule, save, slices_of, table, write_series

from data_prep.geometry import Grid, bounding_box
from data_prep.reading.sources import Source
from data_prep.training_set import convert
from data_prep.training_set.cases import load_cases
from data_prep.training_set.jobs import job_for_item
from data_prep.training_set.label_matching import match_label_files
from data_prep.training_set.prepare import prepare_jobs
from data_prep.training_set.splits import pseudonym
from data_prep.volume import Volume
from nodule_cad.cli import main

FIRST_KJI, SECOND_KJI = (10, 14, 14), (22, 34, 34)


@pytest.fixture(autouse=True)
def skip_lung_segmentation(monkeypatch, tmp_path):
    """Let a 60 mm crop stand for a chest, and run in `tmp_path`."""
    monkeypatch.setattr(convert, "derive_lungs", lambda hu: np.ones(hu.shape, np.uint8))
    monkeypatch.setattr("data_prep.training_set.prepare._draw_annotations", lambda _, path: path.write_bytes(b""))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def scan(phantom):
    return around_nodule(phantom, reach_mm=30)


def make_sphere(scan, center_kji, diameter_mm=12, grid=None):
    distances = np.linalg.norm((grid or scan.grid).points_lps_mm() - scan.grid.lps_from_kji(center_kji), axis=-1)
    return (distances <= diameter_mm / 2).astype(np.uint8)


def write_label(values, grid, path):
    return save(Volume(torch.from_numpy(values), grid), Path(path))


def write_case(scan, image_path, label_path, center_kji=FIRST_KJI):
    save(scan, Path(image_path))
    write_label(make_sphere(scan, center_kji), scan.grid, label_path)


def write_segmentation(path, layers, grid, segments):
    """Write a .seg.nrrd as 3D Slicer does, cropped to its content. `segments` are (name, layer, value)."""
    layers = np.stack(layers)
    box = bounding_box(layers.any(axis=0)) if layers.any() else (slice(0, 1),) * 3
    layers, grid = layers[(slice(None), *box)], grid.crop(box)
    axes = [(str(grid.shape[axis]), "domain", "({},{},{})".format(*grid.kji_to_lps[:3, axis])) for axis in (2, 1, 0)]
    axes = [(str(len(layers)), "list", "none"), *axes] if len(layers) > 1 else axes
    sizes, kinds, directions = map(" ".join, zip(*axes, strict=True))
    lines = ["NRRD0004", "type: unsigned char", f"dimension: {len(axes)}", "space: left-posterior-superior"]
    lines += [f"sizes: {sizes}", f"space directions: {directions}", f"kinds: {kinds}", "encoding: gzip"]
    lines += ["space origin: ({},{},{})".format(*grid.kji_to_lps[:3, 3])]
    for index, (name, layer, value) in enumerate(segments):
        lines += [
            f"Segment{index}_Name:={name}",
            f"Segment{index}_Layer:={layer}",
            f"Segment{index}_LabelValue:={value}",
        ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes("\n".join([*lines, "", ""]).encode() + gzip.compress(np.moveaxis(layers, 0, -1).tobytes()))


def run_prepare(*arguments):
    assert main(["prepare", *arguments, "-o", "prepared", "--workers", "1"]) == 0
    return load_cases("prepared")


def get_error(capsys, *arguments):
    assert main(["prepare", *arguments, "-o", "prepared", "--workers", "1"]) == 1
    return capsys.readouterr().err


def get_centers(scan, spheres):
    return [tuple(np.rint(scan.grid.kji_from_lps(sphere.center_lps_mm)).astype(int).tolist()) for sphere in spheres]


def prepare_centers(scan, *arguments):
    return [get_centers(scan, case.nodules) for case in run_prepare(*arguments)]


LAYOUTS = [
    ("images/{}/ct.nii", "labels/{}/ct.nii.gz", "images --labels labels"),
    ("images/{}/chest.nii", "labels/{}/chest.nii.gz", "images --labels labels"),
    ("images/{}/chest.nii", "labels/{}/segmentation.nii.gz", "images --labels labels"),
    ("images/{}/ct.nii", "labels/{}.nii.gz", "images --labels labels"),
    ("images/{}.nii", "labels/batch1/{}_seg.nii.gz", "images --labels labels"),
    ("data/{}/imaging.nii", "data/{}/segmentation.nii.gz", "data"),
    ("data/{}.nii", "data/{}-label.nii.gz", "data"),
    ("set/imagesTr/{}_0000.nii", "set/labelsTr/{}.nii.gz", "set/imagesTr --labels set/labelsTr"),
    ("set/imagesTr/{}_0000.nii", "set/labelsTr/{}.nii.gz", "set"),
    ("set/imagesTr/{}.nii", "set/labelsTr/{}.nii.gz", "set"),
    ("{}/case.nii", "{}/labels/final/case.nii.gz", "p1 p2"),
]


@pytest.mark.parametrize(("image_path", "label_path", "arguments"), LAYOUTS)
def test_each_scan_gets_its_own_label(image_path, label_path, arguments, scan, capsys):
    for name, center_kji in (("p1", FIRST_KJI), ("p2", SECOND_KJI)):
        write_case(scan, image_path.format(name), label_path.format(name), center_kji)
    assert prepare_centers(scan, *arguments.split()) == [[FIRST_KJI], [SECOND_KJI]]
    Path(label_path.format("p2")).unlink()
    assert re.search("p2|No annotations were found for imaging", get_error(capsys, *arguments.split()))


def test_label_matching_never_crosses_cases():
    rng = random.Random(0)
    match_count = 0
    for _ in range(300):
        cases = [(site, case) for site in ("a", "b") for case in ("1", "2", "10")]
        scan_name, label_name = rng.choice([("ct", "ct"), ("chest", "chest"), ("ct", "seg"), ("x_0000", "x")])
        paths = {case: Path("/images", *case, f"{scan_name}.nii") for case in rng.sample(cases, rng.randint(2, 6))}
        labels = {case: Path("/labels", *case, f"{label_name}.nii") for case in rng.sample(cases, rng.randint(1, 6))}
        sources = [Source("-".join(case), path) for case, path in paths.items()]
        expected = {"-".join(case): labels[case] for case in paths.keys() & labels.keys()}
        assert match_label_files(sources, list(labels.values()), Path("/labels")) == expected
        match_count += len(expected)
    assert match_count > 300


def test_ambiguous_labels_are_errors_that_name_both_files(scan, capsys):
    write_case(scan, "images/p1/chest.nii", "labels/chest.nii.gz")
    save(scan, Path("images/p2/chest.nii"))
    assert "could label images/p1/chest.nii or images/p2/chest.nii" in get_error(capsys, "images", "--labels", "labels")
    for reader in ("first", "second"):
        write_case(scan, "scans/a.nii", f"readers/{reader}/a.nii")
    assert "readers/first/a.nii and readers/second/a.nii" in get_error(capsys, "scans", "--labels", "readers")


@pytest.mark.parametrize("options", [[], ["--labels", "studies/labels"], ["--labels", "studies/labels/final"]], ids=str)
def test_monai_label_datastore_uses_only_final_labels(options, scan, capsys):
    write_case(scan, "studies/a.nii", "studies/labels/original/a.nii.gz", SECOND_KJI)
    write_case(scan, "studies/b.nii", "studies/labels/original/b.nii.gz", SECOND_KJI)
    assert "a model's predictions" in get_error(capsys, "studies", *options)
    write_case(scan, "studies/a.nii", "studies/labels/final/a.nii.gz")
    assert prepare_centers(scan, "studies", *options) == [[FIRST_KJI]]
    assert "without a final label are left out: b" in capsys.readouterr().err


def test_monai_label_boxes_and_label_names_are_read(scan):
    save(scan, Path("studies/a.nii"))
    save(scan, Path("studies/b.nii"))
    values = make_sphere(scan, FIRST_KJI) + 2 * make_sphere(scan, SECOND_KJI)
    write_label(values, scan.grid, "studies/labels/final/b.nii.gz")
    info = {"name": "b.nii.gz", "label_info": [{"name": "trachea", "idx": 1}, {"name": "nodule", "idx": 2}]}
    Path("studies/datastore_v2.json").write_text(json.dumps({"objects": {"b": {"labels": {"final": {"info": info}}}}}))
    center_ras = (scan.grid.lps_from_kji(FIRST_KJI) * [-1, -1, 1]).tolist()
    roi = {"type": "ROI", "coordinateSystem": "RAS", "center": center_ras, "size": [9, 10, 11]}
    Path("studies/labels/final/a.json").write_text(json.dumps({"markups": [roi]}))
    assert prepare_centers(scan, "studies") == [[FIRST_KJI], [SECOND_KJI]]


DATASET_FILES = {
    "nnU-Net v2": {"channel_names": {"0": "PET", "1": "CT"}, "labels": {"vessel": 1, "tumor": [2], "ignore": 3}},
    "nnU-Net v1": {
        "modality": {"0": "PET", "1": "CT"},
        "labels": {"0": "background", "1": "vessel", "2": "cancer", "3": "ignore"},
        "training": [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}],
        "test": ["./imagesTs/b.nii.gz"],
    },
}


@pytest.mark.parametrize("path", ["set", "set/dataset.json"])
@pytest.mark.parametrize("content", DATASET_FILES.values(), ids=DATASET_FILES)
def test_dataset_json_selects_the_ct_channel_and_the_nodule_labels(content, path, scan):
    ignored_kji = (22, 14, 34)
    for name in ("imagesTr/a", "imagesTs/b"):
        save(Volume(scan.data.abs(), scan.grid), Path(f"set/{name}_0000.nii.gz"))
        save(scan, Path(f"set/{name}_0001.nii.gz"))
    values = make_sphere(scan, FIRST_KJI) + 2 * make_sphere(scan, SECOND_KJI) + 3 * make_sphere(scan, ignored_kji)
    write_label(values, scan.grid, "set/labelsTr/a.nii.gz")
    Path("set/dataset.json").write_text(json.dumps(content))
    (case,) = run_prepare(path)
    assert (get_centers(scan, case.nodules), get_centers(scan, case.excluded)) == ([SECOND_KJI], [ignored_kji])


def test_decathlon_list_with_shared_file_names_dicom_and_sections(scan):
    write_case(scan, "p1/ct.nii", "p1/seg.nii")
    write_case(scan, "p2/ct.nii", "p2/seg.nii", SECOND_KJI)
    write_series(slices_of(scan), Path("p3"))
    items = [{"image": [f"p{number}/ct.nii"], "label": f"p{number}/seg.nii"} for number in (1, 2)]
    sections = {"training": items[:1], "validation": items[1:], "test": [{"image": "p3", "label": "p1/seg.nii"}]}
    Path("list.json").write_text(json.dumps(sections))
    splits = [(case.split, get_centers(scan, case.nodules)) for case in run_prepare("list.json")]
    assert splits == [("train", [FIRST_KJI]), ("dev", [SECOND_KJI]), ("test", [FIRST_KJI])]
    jobs = [job_for_item({**item, "image": item["image"][0]}, Path()) for item in items]  # As train.json's `data`.
    prepare_jobs(jobs, Path("from-data"), workers=1)
    assert [get_centers(scan, case.nodules) for case in load_cases("from-data")] == [[FIRST_KJI], [SECOND_KJI]]


@pytest.mark.parametrize(("name", "is_dicom"), [("a.seg.nrrd", False), ("Segmentation.seg.nrrd", True)])
def test_cropped_layered_slicer_segmentation_equals_a_full_label_map(name, is_dicom, scan):
    first, second = make_sphere(scan, FIRST_KJI), make_sphere(scan, SECOND_KJI)
    write_series(slices_of(scan), Path("scene/series")) if is_dicom else save(scan, Path("scene/a.nii"))
    write_label(first + second, scan.grid, "labels/scene/series.nii" if is_dicom else "labels/a.nii")
    expected_mask = np.array(run_prepare("scene", "--labels", "labels")[0].array("nodules"))
    layers = [first + 2 * second, make_sphere(scan, FIRST_KJI, 6), make_sphere(scan, (16, 24, 24), 20)]
    segments = [("Nodule 1", 0, 1), ("Segment_2", 0, 2), ("solid core", 1, 1), ("Right lung", 2, 1)]
    write_segmentation(f"scene/{name}", layers, scan.grid, segments)
    (case,) = run_prepare("scene")
    assert get_centers(scan, case.nodules) == [FIRST_KJI, SECOND_KJI] and case.outlined == (True, True)
    assert np.array_equal(case.array("nodules"), expected_mask)


def test_dicom_seg_labels_the_series_that_it_references(scan):
    required_tags = dict.fromkeys(("PatientSex", "StudyTime", "StudyID", "AccessionNumber"), "")
    Path("labels").mkdir()
    for number, centers_kji in ((1, [FIRST_KJI, SECOND_KJI]), (2, [SECOND_KJI])):
        images = slices_of(scan, SeriesInstanceUID=f"1.2.{number}", **required_tags)
        write_series(images, Path(f"scans/p{number}"))
        masks = np.stack([make_sphere(scan, center_kji) for center_kji in centers_kji], axis=-1)
        segments = [
            highdicom.seg.SegmentDescription(index + 1, "Nodule", codes.SCT.Nodule, codes.SCT.Nodule, "MANUAL")
            for index in range(len(centers_kji))
        ]
        seg = highdicom.seg.Segmentation(images, masks, "BINARY", segments, "1.3", 1, "1.4", 1, *"abcd")
        seg.save_as(f"labels/p{3 - number}.dcm")  # Named after the other scan.
    assert prepare_centers(scan, "scans", "--labels", "labels") == [[FIRST_KJI, SECOND_KJI], [SECOND_KJI]]


def test_generic_label_name_matches_a_single_scan_unless_it_is_in_another_cases_directory(scan, capsys):
    write_case(scan, "images/p1/ct.nii", "other/p2/ct.nii")
    assert "has no volume named as the scan" in get_error(capsys, "images", "--labels", "other")
    write_case(scan, "images/p1/ct.nii", "labels/Segmentation-label.nii")
    assert prepare_centers(scan, "images", "--labels", "labels") == [[FIRST_KJI]]


def test_unused_labels_and_rows_are_reported(scan, capsys):
    write_case(scan, "images/a.nii", "labels/a.nii")
    write_case(scan, "images/a.nii", "labels/a_nodule2.nii")
    run_prepare("images", "--labels", "labels", "--excluded", table(Path("excluded.csv"), HEADER, "z,0,0,0,5"))
    messages = capsys.readouterr().err
    assert "match no scan are unused: a_nodule2.nii" in messages and "not here are unused: z" in messages


def test_empty_segmentation_has_no_nodules_and_unknown_segment_name_is_an_error(scan, capsys):
    save(scan, Path("scene/a.nii"))
    empty_grid = Grid.axial(1, (0, 0, 0))
    write_segmentation("scene/a.seg.nrrd", [np.zeros((1, 1, 1), np.uint8)], empty_grid, [("Nodule", 0, 1)])
    assert prepare_centers(scan, "scene") == [[]]
    layers = [make_sphere(scan, FIRST_KJI), make_sphere(scan, SECOND_KJI)]
    write_segmentation("scene/a.seg.nrrd", layers, scan.grid, [("Nodule", 0, 1), ("RUL", 1, 1)])
    assert prepare_centers(scan, "scene") == [[FIRST_KJI, SECOND_KJI]]
    write_segmentation("scene/a.seg.nrrd", layers, scan.grid, [("Nodule", 0, 1), ("thymus", 1, 1)])
    assert "'thymus' is not recognised" in get_error(capsys, "scene")


@pytest.mark.parametrize("variant", ["labelled slices", "one slice", "oversampled", "one-hot", "values over 255"])
def test_label_volume_variants_give_the_same_nodule(variant, scan):
    save(scan, Path("images/a.nii"))
    values, grid = make_sphere(scan, FIRST_KJI), scan.grid
    if variant == "oversampled":
        grid = Grid.axial(30, grid.lps_from_kji(np.subtract(FIRST_KJI, 7.25)), grid.spacing_kji_mm / 2)
        values = make_sphere(scan, FIRST_KJI, grid=grid)
    elif "slice" in variant:
        box = (bounding_box(values > 0)[0] if variant == "labelled slices" else slice(10, 11), slice(None), slice(None))
        values, grid = values[box], grid.crop(box)
    path = write_label(values.astype(np.int16) * (256 if variant == "values over 255" else 1), grid, "labels/a.nii")
    if variant == "one-hot":
        nib.save(nib.Nifti1Image(np.stack([1 - values, values]).T, grid.ijk_to_ras), path)
    assert prepare_centers(scan, "images", "--labels", "labels") == [[FIRST_KJI]]


@pytest.mark.parametrize("defect", ["shifted", "off the lattice", "no geometry", "outside"])
def test_label_with_another_scans_geometry_is_an_error(defect, scan, capsys):
    save(scan, Path("images/a.nii"))
    values = make_sphere(scan, FIRST_KJI)[: None if defect == "shifted" else 20]
    offset_kji = {"shifted": (4, 0, 0), "off the lattice": (0, 0.4, 0.3), "outside": (-15, 0, 0)}.get(defect, (0, 0, 0))
    grid = Grid.axial(values.shape, scan.grid.lps_from_kji(offset_kji), scan.grid.spacing_kji_mm)
    write_label(values, Grid.axial(values.shape, (0, 0, 0)) if defect == "no geometry" else grid, "labels/a.nii")
    assert "belongs to this scan" in get_error(capsys, "images", "--labels", "labels")


def test_layered_lung_mask_keeps_both_lungs(scan):
    write_case(scan, "images/a.nii", "labels/a.nii")
    layers = [make_sphere(scan, SECOND_KJI, 20), make_sphere(scan, FIRST_KJI, 20)]
    write_segmentation("lungs/a.seg.nrrd", layers, scan.grid, [("left lung", 0, 1), ("right lung", 1, 1)])
    (case,) = run_prepare("images", "--labels", "labels", "--lung-masks", "lungs")
    indices = np.rint(case.grid.kji_from_lps(scan.grid.lps_from_kji([FIRST_KJI, SECOND_KJI, (0, 47, 0)]))).astype(int)
    assert case.array("lungs")[tuple(indices.T)].tolist() == [1, 2, 0]


def write_patients(scan, tags_by_uid):
    small_scan = scan.crop((slice(12, 20), slice(14, 34), slice(14, 34)))
    for series_uid, tags in tags_by_uid.items():
        write_series(slices_of(small_scan, SeriesInstanceUID=series_uid, **tags), Path("scans", series_uid))
    return table(Path("nodules.csv"), HEADER, *(f"{series_uid},,,," for series_uid in tags_by_uid))


def test_placeholder_ids_are_separate_patients_and_spelling_variants_are_one(scan):
    anonymous = {"PatientID": "ANONYMOUS"}
    tags = [
        anonymous,
        *[{**anonymous, "StudyInstanceUID": "1.9"}] * 2,
        {"PatientID": "p-0042"},
        {"PatientID": "P-0042"},
    ]
    annotations = write_patients(scan, {f"1.2.{index}": value for index, value in enumerate(tags)})
    cases = run_prepare("scans", "--annotations", annotations)
    assert [case.patient for case in cases] == ["1.2.0", "1.2.1", "1.2.1", *[pseudonym("P-0042")] * 2]
    assert {case.split for case in cases} == {"train", "dev"}


@pytest.mark.parametrize("patient_ids", [("", ""), ("X-1", "x-1")], ids=str)
def test_spelling_variants_in_two_splits_are_an_error(patient_ids, scan, capsys):
    annotations = write_patients(scan, {"1.2.1": {"PatientID": "P-0042"}, "1.2.2": {"PatientID": "p-0042"}})
    split_rows = (f"1.2.1,train,{patient_ids[0]}", f"1.2.2,dev,{patient_ids[1]}")
    split = table(Path("split.csv"), "seriesuid,split,patient_id", *split_rows)
    error = get_error(capsys, "scans", "--annotations", annotations, "--split", split)
    assert "in two splits" in error and "0042" not in error


def test_scan_without_a_table_row_follows_its_patients_split(scan):
    annotations = write_patients(scan, {"1.2.1": {"PatientID": "P-0042"}, "1.2.2": {"PatientID": "p-0042"}})
    split = table(Path("split.csv"), "seriesuid,split,patient_id", "1.2.1,test,A")
    cases = run_prepare("scans", "--annotations", annotations, "--split", split)
    assert [(case.patient, case.split) for case in cases] == [("A", "test")] * 2
