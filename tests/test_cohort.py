"""`detect --follow-up`: patients over years."""

import shutil
from dataclasses import replace
from datetime import date

import numpy as np
import pytest
import torch
from support import (
    LIDC_NODULES,
    PLACES,
    chest_with,
    contents,
    nearest,
    rows,
    save,
    table,
    torchrun,
    visit,
    write_series,
)

from data_prep.geometry import Grid
from data_prep.phantom import breathed
from data_prep.reading.discovery import find_one, read_scan
from data_prep.volume import Volume
from nodule_cad import Result
from nodule_cad.clinical.registration import LungImage, Registration
from nodule_cad.detection.pipeline import Pipeline

pytestmark = pytest.mark.screening
YEARS = {
    2021: {"creeping": 5.6, "hiding": 7, "vanishing": 9},
    2022: {"creeping": 6.7},
    2023: {"creeping": 7.8, "hiding": 7, "coming": 7},
}


@pytest.fixture
def searches(monkeypatch):
    """One item for each scan that the networks search."""
    made, marks = [], Pipeline.marks
    monkeypatch.setattr(Pipeline, "marks", lambda self, search: made.append(1) or marks(self, search))
    return made


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("years")
    for year, sizes in YEARS.items():
        write_series(visit(chest_with(sizes, year), year), folder / str(year))
    return folder


@pytest.fixture(scope="module")
def followed(detector, scans, tmp_path_factory):
    detector.run(scans, out := tmp_path_factory.mktemp("followed"), follow_up=True)
    return out


def result_of(out, year):
    return Result.load(out / f"1.2.{year}.1" / "findings.json")


def test_a_nodule_keeps_its_track_and_is_rated_by_its_whole_history(followed):
    first, second, third = (result_of(followed, year) for year in YEARS)
    creeping = [nearest(result.findings, PLACES["creeping"]) for result in (first, second, third)]
    assert len({finding.track for finding in creeping}) == 1 and creeping[0].change is None
    assert [seen.date for seen in creeping[2].history] == ["2021-03-01", "2022-03-01", "2023-03-01"]
    assert (creeping[2].change.status, third.lung_rads) == ("stable", "4B") and "keeps growing" in third.lung_rads_rule
    assert sorted(finding.change.status for finding in second.gone) == ["gone", "gone"] and not third.gone
    hiding, coming = (nearest(third.findings, PLACES[name]) for name in ("hiding", "coming"))
    assert hiding.track == nearest(first.findings, PLACES["hiding"]).track
    assert (hiding.change.status, hiding.change.days) == ("new", 365) and "2022-03-01" in hiding.suggestions[-1]
    assert (coming.change.status, coming.lung_rads) == ("new", "4A")
    assert len({row["track"] for row in rows(followed / "findings.csv")}) == 4


def test_the_pages_show_the_change_and_name_no_patient(followed):
    report, index = (followed / "1.2.2023.1" / "report.html").read_text(), (followed / "index.html").read_text()
    assert report.count("Then: 202") == 6 and report.count('class="curve"') == 3 and "%)" in report
    assert (followed / "1.2.2022.1" / "report.html").read_text().count("Then: 2021-03-01") == 6
    assert "New: " in index and index.count("<tbody") == 1
    assert not [name for name, data in contents(followed).items() if b"4711-id" in data and ".dcm" not in name]
    assert {(row["patient"][:2], row["primary"]) for row in rows(followed / "scans.csv")} == {("P-", "true")}


def test_each_scan_is_searched_once_in_whatever_order_they_come(detector, scans, followed, searches, tmp_path):
    detector.run(scans / "2022", tmp_path, follow_up=True)
    before = contents(tmp_path / "1.2.2022.1")
    detector.run(scans / "2023", tmp_path, follow_up=True)
    assert contents(tmp_path / "1.2.2022.1") == before and len(searches) == 2
    assert nearest(result_of(tmp_path, 2023).findings, PLACES["hiding"]).change.status == "new"
    detector.run(scans / "2021", tmp_path)  # The folder stays a cohort's.
    assert len(searches) == 3
    ours, theirs = (rows(folder / "findings.csv") for folder in (tmp_path, followed))
    assert [row | {"patient": ""} for row in ours] == [row | {"patient": ""} for row in theirs]
    assert ours[0]["patient"] != theirs[0]["patient"], "each folder has its own key"
    before = contents(tmp_path)
    detector.run(scans, tmp_path)
    assert contents(tmp_path) == before and len(searches) == 3


def test_an_earlier_scan_whose_files_are_gone_makes_nothing_new(detector, scans, tmp_path):
    moved = shutil.copytree(scans / "2022", tmp_path / "2022")
    detector.run(moved, out := tmp_path / "out", follow_up=True, outputs="tables")
    shutil.rmtree(moved)
    earlier, later = detector.run(scans / "2023", out, outputs="tables")
    assert earlier.status == later.status == "ok" and "no longer where they were" in later.message
    assert {finding.change.status for finding in (*later.result.findings, *later.result.gone)} == {"not compared"}


def test_only_the_thinnest_axial_series_that_covers_the_lungs_is_followed(detector, phantom, searches, tmp_path):
    def cut(step_mm, top_mm=115):
        grid = Grid.covering(phantom.grid.bounds_lps_mm.clip(max=[999, 999, top_mm]), (step_mm, 1.5, 1.5))
        return Volume(phantom.resample(grid).short(), grid)

    fine = cut(1.5)
    coronal = Volume(fine.data.permute(1, 0, 2), Grid((167, 154, 221), fine.grid.kji_to_lps[:, [1, 0, 2, 3]]))
    series = {"short": cut(1.6, 70), "whole": cut(2), "thick": cut(5), "coronal": coronal}
    for number, (name, volume) in enumerate(series.items()):
        write_series(visit(volume, 2024, number), tmp_path / "in" / name)
    detector.run(tmp_path / "in", tmp_path / "out", follow_up=True, outputs="tables")
    listed = {row["source"].split("/")[-1]: (row["status"], row["primary"]) for row in rows(tmp_path / "out/scans.csv")}
    assert listed == dict.fromkeys(series, ("skipped", "false")) | {"whole": ("ok", "true")}
    assert len(rows(tmp_path / "out" / "findings.csv")) == 3 and len(searches) == 1


def test_ranks_share_whole_patients_from_the_table_and_a_place_out_of_view_is_not_gone(tmp_path):
    sizes = {"coming": 8}
    short = chest_with(sizes, 2).crop((slice(0, 70), slice(None), slice(None)))
    volumes = {"a1": chest_with(sizes, 1), "a2": short, "a3": chest_with(sizes, 3), "b": chest_with(sizes, 4)}
    for name, volume in volumes.items():
        save(volume, tmp_path / "in" / f"{name}.nii")
    listed = ("a1;Ann;13/03/2021", "a2;Ann;01/03/2022", "a3;Ann;01/03/2023")
    options = ("--patients", table(tmp_path / "p.csv", "seriesuid;patient;date", *listed), "--outputs", "tables")
    torchrun("-m", "nodule_cad", "detect", tmp_path / "in", "--follow-up", *options, "-o", tmp_path / "out")
    first, last, other = rows(tmp_path / "out" / "findings.csv")
    assert (last["patient"], last["date"], last["change"], last["track"]) == (
        "Ann",
        "2023-03-01",
        "stable",
        first["track"],
    )
    assert (other["patient"][:8], other["change"]) == ("unknown-", "") and other["track"] != first["track"]
    assert [gone.change.status for gone in Result.load(tmp_path / "out/a2/findings.json").gone] == ["not compared"]


def test_another_persons_scan_under_the_same_id_makes_nothing_new_or_gone(detector, data, lidc_folder, tmp_path):
    folders = (data / "pairs" / "elastix" / "baseline.mha", lidc_folder)
    listed = [f"{find_one(folder).id},X,{year}-01-01" for folder, year in zip(folders, (2020, 2021), strict=True)]
    patients = table(tmp_path / "p.csv", "seriesuid,patient,date", *listed)
    _, later, *_ = detector.evaluator(
        folders, tmp_path / "out", follow_up=True, outputs="tables", patients=patients
    ).run()
    assert "do not line up" in later.message and later.result.findings
    assert {finding.change.status for finding in (*later.result.findings, *later.result.gone)} == {"not compared"}


def test_where_the_vessels_do_not_match_a_nodule_is_not_compared(detector, lidc):
    place = nearest(lidc.result.findings, LIDC_NODULES[1][0])
    volume, hu = lidc.scan.volume, lidc.scan.volume.data.clone()
    box = volume.grid.box_around(np.add(place.center_lps_mm, [[-28], [28]]))
    hu[box] = -850 + 60 * torch.randn(hu[box].shape, generator=torch.Generator().manual_seed(0))
    prior = replace(lidc.scan, volume=breathed(Volume(hu, volume.grid)), study_date=date(1999, 6, 1), dicom=None)
    result = detector.detect(lidc.scan, prior=prior)
    assert nearest(result.findings, place.center_lps_mm).change.status == "not compared"
    assert "new" not in {finding.change.status for finding in result.findings}


def test_the_landmarks_of_a_real_pair_are_found_again(detector, data):
    folder = data / "pairs" / "elastix"
    volumes = (read_scan(folder / f"{name}.mha").volume for name in ("followup", "baseline"))
    registration = Registration.between(*(LungImage.of(one, detector.pipeline.search(one).lungs) for one in volumes))
    now, then = (
        np.array([[float(row[f"{name}_{axis}"]) for axis in "xyz"] for row in rows(folder / "landmarks.csv")])
        for name in ("followup", "baseline")
    )
    found = np.array([registration.forward(tuple(place)) for place in now])
    assert np.median(np.linalg.norm(found - then, axis=1)) < 1.5
    assert np.array([registration.backward(tuple(place)) for place in found]) == pytest.approx(now, abs=0.5)
