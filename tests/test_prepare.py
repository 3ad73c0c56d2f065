import json
import math

import numpy as np
import pytest
import torch
from support import HEADER, listed, rows, save, table

from data_prep.annotations import lidc
from data_prep.annotations.tables import read_spheres
from data_prep.geometry import sphere_volume_mm3
from data_prep.phantom import NODULES, paint_ellipsoid
from data_prep.reading.discovery import find_one
from data_prep.training_set.cases import load_cases
from data_prep.volume import Volume
from nodule_cad.cli import main


@pytest.fixture
def scans(phantom_file, tmp_path):
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans" / "001.nii").write_bytes(phantom_file.read_bytes())
    return tmp_path / "scans"


def prepare(source, *arguments):
    return main(["prepare", str(source), *map(str, arguments), "-o", str(source.parent / "prepared"), "--workers", "1"])


def test_spheres_and_lungs_are_derived_and_a_second_run_resumes(scans, tmp_path):
    annotations = table(tmp_path / "a.csv", HEADER, *listed("1"))
    assert prepare(scans, "--annotations", annotations) == 0
    (case,) = load_cases(tmp_path / "prepared")
    kji = np.rint(case.grid.kji_from_lps([*(n.center_lps_mm for n in NODULES), (0, 4, 80)])).astype(int)
    assert case.array("lungs")[tuple(kji.T)].tolist() == [1, 2, 1, 0]
    assert case.array("nodules").sum() / 255 == pytest.approx(
        sum(sphere_volume_mm3(n.diameter_mm) for n in NODULES), rel=0.03
    )
    stamp = (case.folder / "image.npy").stat().st_mtime_ns
    assert prepare(scans, "--annotations", annotations) == 0 and (case.folder / "image.npy").stat().st_mtime_ns == stamp
    assert (tmp_path / "prepared" / "annotations.png").is_file()


def test_a_decathlon_list_with_label_volumes(phantom, scans, tmp_path):
    paint_ellipsoid(label := torch.zeros(phantom.grid.shape), phantom.grid, NODULES[0].center_lps_mm, 14, 1)
    save(Volume(label.round().byte(), phantom.grid), tmp_path / "labels" / "001.nii.gz")
    (tmp_path / "list.json").write_text(
        json.dumps({"training": [{"image": "scans/001.nii", "label": "labels/001.nii.gz"}]})
    )
    assert prepare(tmp_path / "list.json") == 0
    (case,) = load_cases(tmp_path / "prepared")
    assert case.outlined == (True,)
    assert (*case.nodules[0].center_lps_mm, case.nodules[0].diameter_mm) == pytest.approx(
        (*NODULES[0].center_lps_mm, 14), abs=0.4
    )


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([HEADER, *listed("nobody")], "not found: nobody"),
        ([HEADER, "001,0,0,900,5"], "outside the scan"),
        ([HEADER, *listed("001", -1)], "look like RAS"),
        ([f"{HEADER},patient_id,split", "001,0,0,0,5,P,train", "001,9,0,0,5,P,dev"], "in two splits"),
    ],
)
def test_mistakes_are_caught(lines, cause, scans, tmp_path, capsys):
    assert prepare(scans, "--annotations", table(tmp_path / "a.csv", *lines)) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "prepared" / "manifest.json").exists()


def test_the_lidc_xml_gives_luna16s_nodules(data, tables):
    reference, files = read_spheres([tables / "luna16" / "annotations.csv"]), sorted(data.glob("scans/**/*.xml"))
    luna16_patients = {row["patient_id"] for row in rows(tables / "split.csv") if row["luna16_subset"]}
    files = [path for path in files if path.relative_to(data / "scans").parts[0] in luna16_patients]
    assert files
    for path in files:
        source = find_one(path.parent)
        found, expected = lidc.read_consensus(path, source.survey()[0]).nodules, reference.get(source.id, [])
        assert len(found) == len(expected), path
        for nodule in expected:
            ours = min(found, key=lambda sphere: math.dist(sphere.center_lps_mm, nodule.center_lps_mm))
            assert math.dist(ours.center_lps_mm, nodule.center_lps_mm) < 1
            assert ours.diameter_mm == pytest.approx(nodule.diameter_mm, abs=1, rel=0.1)
