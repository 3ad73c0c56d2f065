"""The identity and the follow-up content of the SEG and the SR."""

import re
import shutil
from dataclasses import replace

import pydicom
import pytest
from stub_networks import get_series_uid, make_visit
from support import write_series
from test_outputs import code_of, named, tool

from nodule_cad import Detector
from nodule_cad.cli import main
from nodule_cad.writers.dicom import write_dicom

pytestmark = pytest.mark.usefixtures("module_stub_networks")
FILE_NAMES = ("seg.dcm", "sr.dcm")


def run_detect(directory, datasets, *options):
    """Write `datasets` over the series in `directory`, and return the SEG and the SR that `detect` gives."""
    write_series(datasets, directory / "in")
    assert main(["detect", str(directory / "in"), "--outputs", "dicom", *options, "-o", str(directory / "out")]) == 0
    return [pydicom.dcmread(directory / "out" / datasets[0].SeriesInstanceUID / name) for name in FILE_NAMES]


def get_predecessor_uids(report):
    studies = report.get("PredecessorDocumentsSequence", ())
    return [study.ReferencedSeriesSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID for study in studies]


def validate_documents(directory):
    """Assert that dciodvfy and dsrdump report no error, and return dsrdump's output."""
    for name in FILE_NAMES:
        assert not re.findall("^Error.*", tool("dciodvfy", directory / name), re.MULTILINE)
    dump = tool("dsrdump", "+Pl", directory / "sr.dcm")
    assert not re.findall("^[EF]: .*", dump, re.MULTILINE)
    return dump


@pytest.fixture(scope="module")
def examined(module_stub_networks, tmp_path_factory):
    return Detector().examine(write_series(make_visit({"right_upper": 9}, year=2021), tmp_path_factory.mktemp("in")))


def write_with_header(examined, directory, **attributes):
    """Write the documents of `examined` as if its source had `attributes`, and return them."""
    header = pydicom.Dataset(dict(examined.scan.dicom.headers[0].items()))
    header.file_meta = examined.scan.dicom.headers[0].file_meta
    for keyword, value in attributes.items():
        header.pop(keyword, None)
        setattr(header, keyword, value)
    origin = examined.scan.dicom
    origin = replace(origin, headers=[header, *origin.headers[1:]], all_headers=[header, *origin.all_headers])
    directory.mkdir(exist_ok=True)
    write_dicom(replace(examined, scan=replace(examined.scan, dicom=origin)), directory, directory)
    return [pydicom.dcmread(directory / name) for name in FILE_NAMES]


def test_each_patient_attribute_changes_instance_and_series_uids(examined, tmp_path):
    changes = [
        {},
        {"PatientID": "other"},
        {"IssuerOfPatientID": "hospital"},
        {"PatientName": "Other^Name"},
        {"PatientBirthDate": "19600101"},
        {"PatientSex": "F"},
        {"AccessionNumber": "A1"},
        {"StudyDate": "20210302"},
    ]
    documents = [write_with_header(examined, tmp_path / str(index), **change) for index, change in enumerate(changes)]
    uids = [
        uid for pair in documents for dataset in pair for uid in (dataset.SOPInstanceUID, dataset.SeriesInstanceUID)
    ]
    assert len(set(uids)) == 4 * len(changes)
    assert write_with_header(examined, tmp_path / "repeat")[1].SOPInstanceUID == documents[0][1].SOPInstanceUID


def test_reverted_content_gets_new_uid_and_names_its_predecessors(examined, tmp_path):
    reports = [write_with_header(examined, tmp_path, PatientID=name)[1] for name in ("a", "b", "a", "a")]
    first, second, third, repeated = (report.SOPInstanceUID for report in reports)
    assert len({first, second, third}) == 3 and repeated == third
    assert get_predecessor_uids(reports[2]) == get_predecessor_uids(reports[3]) == [second, first]
    validate_documents(tmp_path)


@pytest.mark.parametrize(
    ("character_set", "encoding", "name"),
    [
        (None, "gbk", "\u6d4b\u8bd5^\u75c5\u4f8b"),
        (None, "gbk", "\u4e57^\u75c5"),  # Its second byte is a backslash.
        ("ISO_IR 100", "gbk", "\u6d4b\u8bd5^\u75c5\u4f8b"),
        ("GB18030", "gb18030", "\u6d4b\u8bd5^\u75c5\u4f8b"),
    ],
)
def test_patient_bytes_and_character_set_are_preserved(character_set, encoding, name, tmp_path):
    attributes = {"PatientName": name.encode(encoding), "PatientID": f"{name[0]}01".encode(encoding)}
    declared = {"SpecificCharacterSet": character_set} if character_set else {}
    documents = run_detect(tmp_path, make_visit({"right_upper": 9}, year=2021, **declared, **attributes))
    for document in documents:
        assert document.get("SpecificCharacterSet") == character_set
        assert {keyword: document.get_item(keyword).value.rstrip(b" ") for keyword in attributes} == attributes
        del document.PatientID
        other_text = "".join(str(element.value) for element in document.iterall() if element.VR in ("UT", "LO", "SH"))
        assert other_text.isascii() and "?" not in other_text


@pytest.mark.parametrize(("plane", "code_value"), [("coronal", "81654009"), ("sagittal", "30730003")])
def test_non_axial_axes_name_their_plane_and_are_not_projected(examined, plane, code_value, tmp_path):
    (finding,) = examined.result.findings
    x, y, z = finding.center_lps_mm
    finding = replace(
        finding, measurement_plane=plane, long_axis_mm=10, long_axis_lps_mm=((x, y, z - 5), (x, y, z + 5))
    )
    _, report = write_with_header(replace(examined, result=replace(examined.result, findings=(finding,))), tmp_path)
    groups = named(report, "126010")[0].ContentSequence
    for group in groups:
        (long_axis,) = named(group, "103339001")
        assert code_of(long_axis, "111031") == code_value and long_axis.MeasuredValueSequence[0].NumericValue == 10
    assert [element.value for element in report.iterall() if element.keyword == "GraphicType"] == ["POINT"]
    assert f"measured in the {plane} plane" in validate_documents(tmp_path)
    tool("tid1500reader", "--inputDICOM", tmp_path / "sr.dcm", "--outputMetadata", tmp_path / "sr.json")


def test_prior_nodule_that_is_not_compared_keeps_the_sr_open(tmp_path):
    run_detect(tmp_path, make_visit({"right_upper": 18}, year=2021), "--follow-up")
    shutil.rmtree(tmp_path / "in")
    (tmp_path / "in").mkdir()
    write_series(make_visit(year=2022), tmp_path / "later")
    assert main(["detect", str(tmp_path / "later"), "--outputs", "dicom", "-o", str(tmp_path / "out")]) == 0
    directory = tmp_path / "out" / get_series_uid(2022)
    segmentation, report = (pydicom.dcmread(directory / name) for name in FILE_NAMES)
    assert code_of(named(report, "C0034375")[0], "RID50134") == "RID50140"
    assert segmentation.SegmentSequence[0].SegmentLabel == "Prior nodule not compared"
    assert re.search("Prior nodule not compared: .* last rated Lung-RADS 4B", validate_documents(directory))
