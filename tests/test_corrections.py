"""`nodule-cad correct`: every output follows, and nothing that a reader did is lost."""

import json
import re
import shutil

import numpy as np
import pydicom
import pytest
from support import PLACES, chest_with, contents, nearest, read_json, rows, save, table, visit, write_series
from test_outputs import tool, volume

from data_prep.sampling.nodule_sampler import NoduleSampler
from data_prep.sampling.stock import Stock
from data_prep.training_set.cases import load_cases
from nodule_cad import Detector, InputError, Result
from nodule_cad.cli import main

pytestmark = pytest.mark.screening
SIZES = {"creeping": 14, "hiding": 7, "coming": 5}
SCAN, HEADER = "1.2.2022.1", "seriesuid,action,coordX,coordY,coordZ,size_mm,texture,solid_mm,lobe"


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return write_series(visit(chest_with(SIZES), 2022), tmp_path_factory.mktemp("corrected") / "2022")


@pytest.fixture(scope="module")
def searched(detector, series):
    detector.run(series, series.parent / "out")
    return series.parent / "out"


@pytest.fixture
def out(searched, tmp_path):
    return shutil.copytree(searched, tmp_path / "out")


def line(action, name=None, rest="", scan=SCAN):
    return ",".join([scan, action, *(map(str, PLACES.get(name, name)) if name else ("", "", "")), rest])


def correct(out, *lines, scan=SCAN):
    assert main(["correct", str(out), table(out.parent / "corrections.csv", HEADER, *lines)]) == 0
    return Result.load(out / scan / "findings.json")


def assert_all_agree(out, result):
    folder, places = out / SCAN, [list(finding.center_lps_mm) for finding in result.findings]
    (scan,), listed, mask = rows(out / "scans.csv"), rows(out / "findings.csv"), volume(folder / "nodules.nii.gz")
    assert (scan["lung_rads"], scan["findings"]) == (result.lung_rads, str(len(places)))
    assert scan["reviewed"] == str(result.reviewed).lower()
    assert [(row["review"], float(row["size_mm"])) for row in listed] == [
        (f.review, f.size_mm) for f in result.findings
    ]
    volumes = np.bincount(mask.numpy().ravel())[1:] * mask.grid.voxel_mm3
    assert volumes.tolist() == pytest.approx([finding.volume_mm3 for finding in result.findings], abs=0.1)
    assert [
        point["position"] for point in read_json(folder / "markups.mrk.json")["markups"][0]["controlPoints"]
    ] == places
    report, dump = (folder / "report.html").read_text(), tool("dsrdump", "+Pl", folder / "sr.dcm")
    assert (
        report.count('<section id="nodule-') == len(places) == len(pydicom.dcmread(folder / "seg.dcm").SegmentSequence)
    )
    for text in (report, dump, (folder / "markups.mrk.json").read_text()):
        assert f"Lung-RADS {result.lung_rads}" in text and result.review_note in text
    for name in ("seg.dcm", "sr.dcm"):
        assert not re.findall("^Error.*", tool("dciodvfy", folder / name), re.MULTILINE)


def uids(out):
    return [pydicom.dcmread(out / SCAN / name).SOPInstanceUID for name in ("seg.dcm", "sr.dcm")]


def test_a_rejection_leaves_every_output_stays_on_record_and_is_undone(out):
    before, first, marks = Result.load(out / SCAN / "findings.json"), uids(out), rows(out / "candidates.csv")
    result = correct(out, line("reject", "creeping"), line("reviewed"))
    assert (before.lung_rads, result.lung_rads, result.reviewed) == ("4A", "3", True)
    assert [finding.size_mm for finding in result.rejected] == [nearest(before.findings, PLACES["creeping"]).size_mm]
    assert rows(out / "candidates.csv") == marks
    assert_all_agree(out, result)
    seg, report = (pydicom.dcmread(out / SCAN / name) for name in ("seg.dcm", "sr.dcm"))
    replaced = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
    assert [seg.SourceInstanceSequence[0].ReferencedSOPInstanceUID, replaced.ReferencedSOPInstanceUID] == first
    second, undone = uids(out), correct(out, line("undo"), line("undo", "creeping"))
    assert undone.findings == before.findings and not undone.reviewed and len({*first, *second, *uids(out)}) == 6
    log = read_json(out / SCAN / "corrections.json")["corrections"]
    assert [one["action"] for one in log if one["time"]] == ["reject", "accept", "accept", "reviewed", "undo", "undo"]


def test_edits_change_the_category_the_mask_and_the_risk_and_keep_the_machines_answer(out):
    before = nearest(Result.load(out / SCAN / "findings.json").findings, PLACES["hiding"])
    result = correct(out, line("edit", "hiding", "16,,,RML"), line("edit", "creeping", ",Part solid,4"))
    grown, mixed = (nearest(result.findings, PLACES[name]) for name in ("hiding", "creeping"))
    assert (grown.size_mm, grown.lung_rads, grown.lobe, grown.side) == (16, "4B", "RML", "right")
    assert grown.volume_mm3 / before.volume_mm3 == pytest.approx((16 / before.size_mm) ** 3, rel=0.15)
    assert (
        grown.brock_low > before.brock_low
        and grown.machine["size_mm"] == before.size_mm
        and grown.track == before.track
    )
    assert (mixed.texture, mixed.solid_mm, mixed.lung_rads, mixed.machine["texture"]) == ("part-solid", 4, "3", "solid")
    assert_all_agree(out, result)


def test_corrections_outlive_another_search_and_a_missed_nodule_is_added(series, out):
    correct(out, line("reject", "coming"), line("accept", "hiding"))
    (blind,) = Detector(mode="joint3d", threshold=1).run(series, out)
    assert [finding.review for finding in (*blind.result.findings, *blind.result.rejected)] == ["accepted", "rejected"]
    result = correct(out, line("add", tuple(np.add(PLACES["creeping"], 2))), line("reviewed"))
    added = nearest(result.findings, PLACES["creeping"])
    assert (added.review, result.reviewed, result.mode) == ("added", True, "joint3d")
    assert added.diameter_mm == pytest.approx(14, abs=1.5)
    assert_all_agree(out, result)


def test_a_scan_is_no_longer_reviewed_once_it_has_a_finding_that_nobody_saw(detector, series, tmp_path):
    Detector(threshold=1).run(series, out := tmp_path / "out", outputs="tables")
    assert correct(out, line("reviewed")).reviewed
    (outcome,) = detector.run(series, out, outputs="tables")
    assert not outcome.result.reviewed and "3 of its findings have come since" in outcome.message


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (line("reject", (82, -22, 28)), "line 3: there is no finding at"),
        (line("add", (0, 0, 900)), "outside the scan"),
        (line("remove", "hiding"), "Use one of accept, reject"),
        (line("edit", "hiding", ",part-solid"), "needs the size of its solid part"),
        (line("reject", "hiding", scan="9.9"), "no result for 9.9"),
    ],
)
def test_one_wrong_row_changes_nothing(out, wrong, cause, capsys):
    before, listed = contents(out), table(out.parent / "c.csv", HEADER, line("reject", "coming"), wrong)
    assert main(["correct", str(out), listed]) == 1
    assert cause in capsys.readouterr().err and contents(out) == before


def test_what_was_edited_by_hand_is_noticed(detector, series, out):
    record = read_json(out / SCAN / "findings.json")
    (out / SCAN / "findings.json").write_text(json.dumps(record | {"findings": record["findings"][:1]}))
    before = contents(out)
    with pytest.raises(InputError, match="use 'nodule-cad review' or 'correct'"):
        detector.run(series, out)
    assert contents(out) == before
    (out / SCAN / "findings.json").unlink()
    (out / SCAN / "corrections.json").write_text("{")
    assert "corrections.json is damaged" in detector.run(series, out)[0].message


def test_markups_saved_over_ours_by_slicer(out, capsys):
    file = out / SCAN / "markups.mrk.json"
    saved, findings = read_json(file), Result.load(out / SCAN / "findings.json").findings
    (markup,), unwanted = saved["markups"], nearest(findings, PLACES["hiding"])
    del markup["controlPoints"][unwanted.number - 1]
    markup["coordinateSystem"] = "RAS"
    for point in markup["controlPoints"]:
        point["position"] = np.multiply(point["position"], (-1, -1, 1)).tolist()
    file.write_text(json.dumps(saved))
    assert main(["correct", str(out), str(file), "--reviewed"]) == 0
    result = Result.load(out / SCAN / "findings.json")
    assert [finding.track for finding in result.rejected] == [unwanted.track] and result.reviewed
    assert [read_json(kept) for kept in file.parent.glob("edited-*.mrk.json")] == [saved]
    del markup["controlPoints"][0]
    (out.parent / "old.mrk.json").write_text(json.dumps(saved))
    assert main(["correct", str(out), str(out.parent / "old.mrk.json")]) == 1
    assert "have changed since" in capsys.readouterr().err


def test_a_suggestion_is_applied_and_later_visits_follow_a_correction(detector, tmp_path):
    sizes = {"pleural": 7, "hiding": 9}
    for year in (2022, 2023):
        write_series(visit(chest_with(sizes | {"hiding": year - 2013}, year), year), tmp_path / "in" / str(year))
    first, _ = detector.run(tmp_path / "in", out := tmp_path / "out", follow_up=True, outputs="tables")
    assert "juxtapleural" in nearest(first.result.findings, PLACES["pleural"]).suggestions[0]
    later = correct(out, line("apply", "pleural"), line("edit", "hiding", "6"), scan="1.2.2023.1")
    assert nearest(Result.load(out / SCAN / "findings.json").findings, PLACES["pleural"]).lung_rads == "2"
    assert "a reader found juxtapleural" in nearest(later.findings, PLACES["pleural"]).lung_rads_rule
    assert (nearest(later.findings, PLACES["hiding"]).change.status, later.lung_rads) == ("growing", "4B")
    assert [row["lung_rads"] for row in rows(out / "scans.csv")] == ["3", "4B"]


def test_corrections_do_not_pass_to_another_scan_of_the_same_name(detector, tmp_path):
    detector.run(save(chest_with(SIZES), tmp_path / "ct.nii"), out := tmp_path / "out", outputs="tables")
    correct(out, line("reject", "creeping", scan="ct"), scan="ct")
    (outcome,) = detector.run(save(chest_with(SIZES, 5), tmp_path / "ct.nii"), out, outputs="tables")
    assert len(outcome.result.findings) == 3 and "no longer apply" in outcome.message


def test_only_reviewed_scans_become_training_data_with_their_rejections_as_hard_places(out, tmp_path, capsys):
    command = ["prepare", "--reviewed", str(out), "-o", str(tmp_path / "prepared")]
    correct(out, line("reject", "hiding"))
    assert main(command) == 1 and "No scan is marked as reviewed" in capsys.readouterr().err
    correct(out, line("reviewed"))
    assert main(command) == 0
    (case,) = load_cases(tmp_path / "prepared")
    assert case.outlined == (True, True) and case.rejected[0].center_lps_mm == pytest.approx(PLACES["hiding"], abs=1)
    sampler, rng = NoduleSampler(shape=[32] * 3, shares={"hard": 1}), np.random.default_rng(0)
    drafts, struck = [sampler.draw(Stock([case]), rng) for _ in range(100)], case.grid.kji_from_lps(PLACES["hiding"])
    assert sum(np.allclose(draft.focus, draft.cutout.from_case(struck), atol=1) for draft in drafts) >= 2
