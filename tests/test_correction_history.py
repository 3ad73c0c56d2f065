"""Corrections across histories: interrupted runs, outdated sign-offs, replaced images and stale markups."""

import json
import os
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from stub_networks import SITES, get_series_uid, make_chest, make_visit, write_visit
from support import as_scan, nearest, read_json, rows, save, table, write_series

from data_prep.geometry import Grid
from data_prep.volume import Volume
from nodule_cad import Result
from nodule_cad.cli import main
from nodule_cad.clinical.image_identity import contains_images
from nodule_cad.store.corrections import Corrections
from nodule_cad.tools.desk import Desk

pytestmark = pytest.mark.usefixtures("module_stub_networks")
FIRST, SECOND = get_series_uid(2021), get_series_uid(2022)
HEADER = "seriesuid,action,coordX,coordY,coordZ,size_mm"
LESIONS = {"right_upper": 9, "left_lower": 7}


class Killed(BaseException):
    """Raised in place of a write, and not handled by the product."""


def run_detect(scans, output, *options):
    assert main(["detect", str(scans), "-o", str(output), "--outputs", "tables,markups", *options]) == 0


def make_row(scan_id, action, site=None, *values):
    return ",".join(map(str, (scan_id, action, *SITES.get(site, ("", "", "")), *values)))


def run_correct(output, *lines, header=HEADER, options=()):
    return main(["correct", str(output), table(output.parent / "corrections.csv", header, *lines), *options])


def load_result(output, scan_id=FIRST):
    return Result.load(output / scan_id / "findings.json")


def get_state(output):
    """Return the results, the correction steps and the tables, without times."""
    logs = [Corrections.load(output / scan_id).log for scan_id in (FIRST, SECOND)]
    return (
        [load_result(output, scan_id) for scan_id in (FIRST, SECOND)],
        [[replace(correction, time="") for correction in log] for log in logs],
        [row | {"seconds": ""} for row in rows(output / "scans.csv")],
        rows(output / "findings.csv"),
    )


@pytest.fixture(scope="module")
def cohort_template(module_stub_networks, tmp_path_factory):
    root = tmp_path_factory.mktemp("history")
    for year in (2021, 2022):
        write_visit(root / "scans" / str(year), LESIONS, year=year)
    run_detect(root / "scans", root / "output", "--follow-up")
    return root / "output"


@pytest.fixture
def cohort(cohort_template, tmp_path):
    return shutil.copytree(cohort_template, tmp_path / "output")


def run_until_killed(monkeypatch, arguments, should_kill):
    """Run a command, and fail every rename from the first for which `should_kill(target)`. Return whether one did."""
    replace_file, is_killed = os.replace, False

    def replace_or_kill(source, target):
        nonlocal is_killed
        if is_killed := is_killed or should_kill(Path(target)):
            raise Killed
        replace_file(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_or_kill)
        try:
            assert main(list(map(str, arguments))) == 0
        except Killed:
            return True
    return False


def test_a_killed_run_leaves_no_stale_table_and_its_repetition_equals_one_run(cohort, tmp_path, monkeypatch):
    assert run_correct(cohort, make_row(FIRST, "accept", "right_upper"), make_row(FIRST, "reject", "left_lower")) == 0
    lines = (
        make_row(SECOND, "edit", "left_lower", 12),
        make_row(FIRST, "undo"),
        make_row(FIRST, "edit", "right_upper", 6),
    )
    file = table(tmp_path / "changes.csv", HEADER, *lines)
    before, targets = get_state(cohort), []
    reference = shutil.copytree(cohort, tmp_path / "reference")
    run_until_killed(monkeypatch, ["correct", reference, file, "--reviewed"], targets.append)
    expected = get_state(reference)
    assert [(result.reviewed, result.rejected) for result in expected[0]] == [(True, ())] * 2
    names = ("corrections.json", "findings.json", "scans.csv")
    for kill_index in [0, *(index for index, target in enumerate(targets) if target.name in names)]:
        output, indices = shutil.copytree(cohort, tmp_path / f"killed{kill_index}"), count()
        arguments = ["correct", output, file, "--reviewed"]
        assert run_until_killed(monkeypatch, arguments, lambda _, i=indices, n=kill_index: next(i) == n)
        assert not (output / "scans.csv").exists() or get_state(output) == before
        assert main(list(map(str, arguments))) == 0
        assert get_state(output) == expected


def test_a_completed_undo_file_undoes_another_step(cohort):
    assert run_correct(cohort, *(make_row(FIRST, "reject", site) for site in LESIONS)) == 0
    for expected_count in (1, 0):
        assert run_correct(cohort, make_row(FIRST, "undo")) == 0
        assert len(load_result(cohort).rejected) == expected_count


def test_review_completes_a_killed_save_when_it_starts(cohort, tmp_path, monkeypatch):
    file = table(tmp_path / "changes.csv", HEADER, make_row(FIRST, "reject", "left_lower"))
    assert run_until_killed(monkeypatch, ["correct", cohort, file], lambda target: target.name == "findings.json")
    Desk(cohort).finish_interrupted_saves()
    assert [(row["status"], row["findings"]) for row in rows(cohort / "scans.csv")] == [("ok", "1"), ("ok", "2")]


@pytest.mark.parametrize("format_version", [1, 2])
def test_a_sign_off_lapses_while_an_earlier_edit_changes_the_category(cohort, format_version):
    assert run_correct(cohort, make_row(SECOND, "reviewed")) == 0
    if format_version == 1:
        content = read_json(path := cohort / SECOND / "corrections.json")
        for correction in content["corrections"]:
            del correction["signature"], correction["prior_seriesuid"]
        path.write_text(json.dumps(content | {"format_version": 1}))
    signed = load_result(cohort, SECOND)
    assert run_correct(cohort, make_row(FIRST, "edit", "right_upper", 5)) == 0
    result = load_result(cohort, SECOND)
    assert (signed.reviewed, result.reviewed, result.lung_rads) == (True, False, "4B")
    assert f"category has changed from {signed.lung_rads} to 4B" in rows(cohort / "scans.csv")[1]["message"]
    assert run_correct(cohort, make_row(FIRST, "undo")) == 0
    assert load_result(cohort, SECOND).reviewed


def test_a_sign_off_covers_the_other_rows_of_its_file_but_not_a_later_edit(cohort):
    assert run_correct(cohort, make_row(SECOND, "reviewed"), make_row(SECOND, "edit", "left_lower", 12)) == 0
    assert load_result(cohort, SECOND).reviewed
    assert run_correct(cohort, make_row(SECOND, "edit", "left_lower", 20)) == 0
    assert not load_result(cohort, SECOND).reviewed


def test_a_late_prior_ends_a_sign_off_and_an_infection(tmp_path):
    lesions = {(x, 15.0, z): 9 for x in (-42.0, 42.0) for z in (-24.0, -8.0, 8.0, 24.0)}
    write_visit(tmp_path / "2022", lesions, year=2022)
    run_detect(tmp_path / "2022", output := tmp_path / "output", "--follow-up")
    for _ in range(2):
        assert run_correct(output, make_row(SECOND, "apply"), options=["--reviewed"]) == 0
    result = load_result(output, SECOND)
    assert (result.lung_rads, result.reviewed, result.revision) == ("0", True, 2)
    run_detect(write_visit(tmp_path / "2021", {}, year=2021), output)
    result = load_result(output, SECOND)
    assert result.lung_rads in ("4A", "4B") and not result.reviewed
    assert "confirmed an infection, but the findings have changed" in " ".join(result.warnings)


def test_a_reader_resolves_a_prior_nodule_that_is_not_compared(tmp_path, capsys):
    run_detect(
        write_visit(tmp_path / "2021", {"left_lower": 16}, year=2021), output := tmp_path / "output", "--follow-up"
    )
    shutil.rmtree(tmp_path / "2021")
    run_detect(write_visit(tmp_path / "2022", {}, year=2022), output)
    assert run_correct(output, make_row(SECOND, "reviewed")) == 0
    (prior,) = load_result(output, SECOND).not_compared
    assert load_result(output, SECOND).lung_rads == "4B"
    assert run_correct(output, make_row(SECOND, "resolve")) == 1
    assert prior.track in capsys.readouterr().err
    assert run_correct(output, f"{SECOND},resolve,{prior.track}", header="seriesuid,action,track") == 0
    result = load_result(output, SECOND)
    assert (result.lung_rads, result.not_compared, [finding.review for finding in result.gone]) == (
        "1",
        (),
        ["resolved"],
    )
    run_detect(write_visit(tmp_path / "2023", {}, year=2023), output)
    assert [row["lung_rads"] for row in rows(output / "scans.csv")] == ["4B", "1", "1"]
    assert run_correct(output, make_row(SECOND, "undo", "left_lower")) == 0
    assert [row["lung_rads"] for row in rows(output / "scans.csv")] == ["4B"] * 3
    assert run_correct(output, make_row(SECOND, "resolve", "left_lower")) == 0
    assert load_result(output, SECOND).lung_rads == "1"


@pytest.mark.parametrize(
    ("row", "expected_sizes"),
    [(("reject", "right_upper"), [7]), (("edit", "right_upper", 5), [5, 7]), (("reviewed",), [7, 9])],
    ids=["reject", "edit", "reviewed"],
)
def test_a_visit_can_be_corrected_after_the_images_of_its_prior_are_deleted(row, expected_sizes, tmp_path):
    for year in (2021, 2022):
        write_visit(tmp_path / "scans" / str(year), LESIONS, year=year)
    run_detect(tmp_path / "scans", output := tmp_path / "output", "--follow-up")
    shutil.rmtree(tmp_path / "scans" / "2021")
    assert run_correct(output, make_row(SECOND, *row), options=["--reviewed"]) == 0
    result = load_result(output, SECOND)
    assert sorted(finding.size_mm for finding in result.findings) == pytest.approx(expected_sizes, abs=0.7)
    assert result.reviewed


@pytest.mark.parametrize("series_uid", ["", FIRST], ids=["no_uid", "reused_uid"])
def test_corrections_do_not_pass_to_other_images_with_the_same_headers(series_uid, tmp_path):
    scans, output = tmp_path / "scan", tmp_path / "output"
    run_detect(write_visit(scans, LESIONS, year=2021, SeriesInstanceUID=series_uid), output)
    scan_id = rows(output / "scans.csv")[0]["seriesuid"]
    assert run_correct(output, make_row(scan_id, "reject", "right_upper"), options=["--reviewed"]) == 0
    tags = {"SeriesInstanceUID": series_uid, "PatientID": "patient-0-id", "StudyInstanceUID": "1.2.0.2021"}
    run_detect(write_visit(scans, LESIONS, year=2021, patient=1, **tags), output)
    assert [(row["findings"], row["reviewed"]) for row in rows(output / "scans.csv")] == [("2", "false")]


def test_corrections_but_no_sign_off_apply_after_more_slices_arrive(tmp_path):
    datasets, output = make_visit(LESIONS, year=2021), tmp_path / "output"
    run_detect(write_series(datasets[2:-3], tmp_path / "scan"), output)
    assert run_correct(output, make_row(FIRST, "reject", "right_upper"), options=["--reviewed"]) == 0
    run_detect(write_series(datasets, tmp_path / "scan"), output)
    result = load_result(output)
    assert (len(result.findings), len(result.rejected), result.reviewed) == (1, 1, False)


@pytest.mark.parametrize("seed", range(10))
def test_a_checksum_identifies_a_subset_of_slices_at_its_position(seed):
    rng = np.random.default_rng(seed)
    hu = torch.from_numpy(rng.integers(-1000, 100, (30, 4, 4), dtype=np.int16))
    start, stop, stride = int(rng.integers(0, 9)), int(rng.integers(20, 30)), int(rng.integers(1, 4))

    def make_scan(voxels, first_index=0, step=1):
        origin = (-180.005, 12.345, round(-123.125 + first_index * 0.625, 4))
        return as_scan(Volume(voxels, Grid.axial(voxels.shape, origin, (0.625 * step, 0.703125, 0.703125))))

    subset = make_scan(hu[start:stop:stride], start, stride)
    assert contains_images(make_scan(hu), subset.checksum)
    assert not contains_images(make_scan(hu, first_index=1), subset.checksum)
    assert not contains_images(make_scan(hu + 1), subset.checksum)
    assert not contains_images(subset, make_scan(hu).checksum)


def save_emptied_markups(source, target, kept_keys=("type", "coordinateSystem", "labelFormat")):
    """Save the list without points. 3D Slicer keeps its label format, and drops its name and description."""
    (markup,) = read_json(source)["markups"]
    target.write_text(json.dumps({"markups": [{key: markup[key] for key in kept_keys} | {"controlPoints": []}]}))
    return str(target)


def test_emptied_markups_reject_only_the_findings_that_they_were_written_for(cohort, tmp_path, capsys):
    source = cohort / FIRST / "markups.mrk.json"
    stale = save_emptied_markups(source, tmp_path / "stale.mrk.json")
    anonymous = save_emptied_markups(source, tmp_path / "anonymous.mrk.json", ("type", "coordinateSystem"))
    assert run_correct(cohort, make_row(FIRST, "add", "left_upper", 10)) == 0
    before = get_state(cohort)
    for file, scan_id, expected_error in (
        (stale, FIRST, "have changed since"),
        (stale, SECOND, "another scan"),
        (anonymous, FIRST, "no record of the findings"),
    ):
        assert main(["correct", str(cohort), file, "--scan", scan_id]) == 1
        assert expected_error in capsys.readouterr().err
    assert get_state(cohort) == before
    current = save_emptied_markups(source, tmp_path / "current.mrk.json")
    for _ in range(2):
        assert main(["correct", str(cohort), current, "--scan", FIRST]) == 0
        assert (len(load_result(cohort).rejected), load_result(cohort).findings) == (3, ())


def test_markups_do_not_apply_to_another_volume_of_the_same_name(tmp_path, capsys):
    run_detect(save(make_chest(LESIONS), tmp_path / "ct.nii"), output := tmp_path / "output")
    stale = shutil.copy(output / "ct" / "markups.mrk.json", tmp_path / "stale.mrk.json")
    run_detect(save(make_chest(LESIONS, anatomy=1, seed=1), tmp_path / "ct.nii"), output)
    assert main(["correct", str(output), str(stale), "--reviewed"]) == 1
    assert "another scan" in capsys.readouterr().err


@pytest.mark.parametrize("killed_at", ["corrections.json", "markups.mrk.json", "scans.csv"])
def test_a_killed_run_on_markups_saved_over_ours_can_be_repeated(cohort, killed_at, monkeypatch):
    path = cohort / SECOND / "markups.mrk.json"
    arguments = ["correct", str(cohort), save_emptied_markups(path, path)]
    assert run_until_killed(monkeypatch, arguments, lambda target: target.name == killed_at)
    assert main(arguments) == 0
    assert [row["findings"] for row in rows(cohort / "scans.csv")] == ["2", "0"]
    assert len(list(path.parent.glob("edited-*.mrk.json"))) == 1


@pytest.mark.parametrize(("action", "column"), [("accept", "size"), ("edit", "Diameter (mm)")])
def test_a_size_synonym_edits_the_finding(cohort, action, column):
    assert run_correct(cohort, make_row(SECOND, action, "left_lower", 16), header=f"scan_id,action,x,y,z,{column}") == 0
    assert nearest(load_result(cohort, SECOND).findings, SITES["left_lower"]).size_mm == 16


def test_unused_columns_rows_and_values_are_reported(cohort, capsys):
    lines = (make_row(SECOND, "reject", "left_lower", 16, "vessel"), make_row(SECOND, "", "right_upper", 12))
    assert run_correct(cohort, *lines, header=f"{HEADER},comment") == 0
    stderr = capsys.readouterr().err
    assert "unused columns: 'comment'" in stderr
    assert "line 2: reject does not use size_mm" in stderr
    assert "line 3: unused, because action is empty" in stderr


def test_findings_csv_with_an_action_column(cohort, capsys):
    findings = rows(cohort / "findings.csv")

    def run_with(*changes):
        edited = [finding | {"action": "accept"} | change for finding, change in zip(findings, changes, strict=False)]
        lines = (",".join(f'"{cell}"' for cell in finding.values()) for finding in edited)
        return run_correct(cohort, *lines, header=",".join(edited[0])), capsys.readouterr().err

    status, stderr = run_with({"action": "edit", "diameter_mm": "16"})
    assert status == 1 and "diameter_mm cannot be edited" in stderr
    status, stderr = run_with({"size": "16"})
    assert status == 1 and "'size_mm' and 'size' both mean size_mm" in stderr
    changes = ({"action": "edit", "size_mm": "16"}, {"action": "reject"})
    assert run_with(*changes) == (0, "")
    assert run_with(*changes)[0] == 0
    result = load_result(cohort)
    assert ([finding.size_mm for finding in result.findings], result.revision) == ([16], 2)
