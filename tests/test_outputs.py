"""Each output puts a nodule in the same place, and independent programs agree."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
import pytest
import torch
from support import around_nodule, as_enhanced, centers, read_json, rows, slices_of, write_series
from test_reading import shuffled, stripped, turned

from data_prep.reading.volume_files import read_volume_file
from data_prep.volume import Volume
from nodule_cad import Detector


def tool(name, *arguments):
    program = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name) or pytest.skip(f"needs {name}")
    done = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, errors="replace", timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def volume(path):
    values, grid = read_volume_file(path)
    return Volume(torch.from_numpy(np.ascontiguousarray(values)), grid)


@pytest.fixture(scope="module", params=["chest", "feet first", "stripped", "enhanced", "no findings", "lidc"])
def written(request, detector, phantom, tmp_path_factory):
    folder, piece = tmp_path_factory.mktemp("outputs"), around_nodule(phantom)
    series = {
        "chest": lambda: slices_of(phantom, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë"),
        "feet first": lambda: slices_of(turned(piece, flips=(0, 2))),
        "stripped": lambda: stripped(slices_of(piece)),
        "enhanced": lambda: as_enhanced(shuffled(slices_of(piece))),
        "no findings": lambda: slices_of(piece),
    }
    if request.param == "lidc":
        source = request.getfixturevalue("lidc_folder")
    else:
        source = write_series(series[request.param](), folder / "in")
    if request.param not in ("chest", "lidc"):
        detector = Detector(search_region="whole", threshold=1 if request.param == "no findings" else None)
    outcome = detector.run(source, folder / "out")[0]
    assert outcome.status == "ok", outcome.message
    assert bool(outcome.result.findings) == (request.param != "no findings")
    return folder / "out" / outcome.seriesuid, outcome.result.findings, source


def test_tables_masks_and_markups_agree(written):
    folder, findings, _ = written
    places, mask = [list(finding.center_lps_mm) for finding in findings], volume(folder / "nodules.nii.gz")
    (markup,) = read_json(folder / "markups.mrk.json")["markups"]
    assert markup["coordinateSystem"] == "LPS"
    assert (
        [point["position"] for point in markup["controlPoints"]]
        == centers(rows(folder.parent / "findings.csv"))
        == places
    )
    assert centers(rows(folder.parent / "candidates.csv"))[: len(places)] == places
    for finding in findings:
        voxels = np.argwhere(mask.numpy() == finding.number)
        assert mask.grid.lps_from_kji(voxels.mean(axis=0)) == pytest.approx(finding.center_lps_mm, abs=0.6)
        assert len(voxels) * mask.grid.voxel_mm3 == pytest.approx(finding.volume_mm3, abs=0.1)


def test_dicom_results_are_valid_and_refer_to_the_source(written):
    folder, _, source = written
    images = {pydicom.dcmread(path, stop_before_pixels=True).SOPInstanceUID for path in source.glob("*.dcm")}
    referenced = pydicom.dcmread(folder / "seg.dcm").ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert referenced and {item.ReferencedSOPInstanceUID for item in referenced} <= images
    patient = pydicom.dcmread(next(source.glob("*.dcm"))).get("PatientName") or ""
    for name in ("seg.dcm", "sr.dcm"):
        assert str(pydicom.dcmread(folder / name).PatientName).rstrip("^") == patient
        assert not re.findall("^Error.*", tool("dciodvfy", folder / name), re.MULTILINE)
    assert "Lung-RADS" in tool("dsrdump", folder / "sr.dcm")


def named(item, value):
    return [one for one in item.ContentSequence if one.ConceptNameCodeSequence[0].CodeValue == value]


def code_of(item, name):
    return named(item, name)[0].ConceptCodeSequence[0].CodeValue


def test_the_sr_has_codes_and_axes_that_a_viewer_draws_on_the_nodule(written):
    folder, findings, source = written
    report = pydicom.dcmread(folder / "sr.dcm")
    images = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, source.glob("*.dcm"))}
    categories = dict(zip(("0", "1", "2", "3", "4A", "4B"), range(50135, 50141), strict=True))
    exam = read_json(folder / "findings.json")["lung_rads"]
    assert code_of(named(report, "C0034375")[0], "RID50134") == f"RID{categories[exam]}"
    groups = named(report, "126010")[0].ContentSequence if findings else []
    for finding, group, axes in zip(findings, groups[: len(findings)], groups[len(findings) :], strict=True):
        assert named(group, "112040")[0].UID == named(axes, "112040")[0].UID
        sites = {"UL": "45653009", "ML": "72481006", "LL": "90572001", "": "39607008"}
        assert code_of(group, "363698007") == sites[(finding.lobe or "")[1:]]
        assert code_of(group, "RID50134") == f"RID{categories[finding.lung_rads]}"
        assert (code_of(group, "112010") == "RID50151") == (finding.texture == "solid")
        for name, length in (("103339001", finding.long_axis_mm), ("103340004", finding.short_axis_mm)):
            (line,) = named(axes, name)[0].ContentSequence
            reference = line.ContentSequence[0].ReferencedSOPSequence[0]
            to_lps = hd.spatial.ImageToReferenceTransformer.for_image(
                images[reference.ReferencedSOPInstanceUID], frame_number=reference.get("ReferencedFrameNumber")
            )
            ends = to_lps(np.reshape(line.GraphicData, (2, 2)))
            assert np.linalg.norm(ends[1] - ends[0]) == pytest.approx(length, abs=0.02)
            stated = finding.long_axis_lps_mm if name == "103339001" else finding.short_axis_lps_mm
            assert ends[:, :2] == pytest.approx(np.array(stated)[:, :2], abs=0.02)
            assert np.linalg.norm(ends.mean(axis=0) - finding.center_lps_mm) < 1.5 + finding.diameter_mm / 3


def test_dcmqi_reads_back_the_masks_and_numbers(written, tmp_path):
    folder, findings, _ = written
    tool("segimage2itkimage", "--inputDICOM", folder / "seg.dcm", "--outputDirectory", tmp_path, "--outputType", "nrrd")
    tool("tid1500reader", "--inputDICOM", folder / "sr.dcm", "--outputMetadata", tmp_path / "sr.json")
    ours, groups = volume(folder / "nodules.nii.gz"), read_json(tmp_path / "sr.json").get("Measurements") or []
    for finding, group in zip(findings, [one for one in groups if "ReferencedSegment" in one], strict=True):
        theirs = volume(tmp_path / f"{finding.number}.nrrd").resample(ours.grid, nearest=True, fill=0)
        assert torch.equal(theirs > 0, ours.data == finding.number)
        values = {item["quantity"]["CodeMeaning"]: float(item["value"]) for item in group["measurementItems"]}
        assert (values["Volume"], values["Long axis"]) == (finding.volume_mm3, finding.long_axis_mm)
        assert group["ReferencedSegment"] == finding.number


def test_the_report_needs_no_network(detector, phantom_file, tmp_path):
    detector.run(phantom_file, tmp_path, outputs="report")
    page = (tmp_path / "chest" / "report.html").read_text()
    assert all(link.startswith(("data:", "#", "../index.html")) for link in re.findall(r'(?:href|src)="(.*?)"', page))
    assert "for research use" in page and detector.pipeline.weights["detector"] in page
    assert 'href="./chest/report.html"' in (tmp_path / "index.html").read_text()
