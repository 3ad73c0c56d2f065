"""After any history, an output directory equals a fresh run on the same scans, corrections and patients table."""

import os
import shutil
import stat
from itertools import count
from pathlib import Path

import pytest
from stub_networks import SITES, get_series_uid, make_chest, make_visit, write_visit
from support import contents, rows, save, table, write_series

from nodule_cad import Result
from nodule_cad.cli import main
from nodule_cad.writers.tables import TABLES

pytestmark = [pytest.mark.screening, pytest.mark.usefixtures("stub_networks")]
SMALL, GROWN = {"right_upper": 6.5}, {"right_upper": 10}
FIRST, SECOND = map(get_series_uid, (2021, 2022))
NO_UID = {"SeriesInstanceUID": ""}
OUT = Path("out")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_detect(arguments, output_directory=OUT):
    """Return the rows of scans.csv by seriesuid."""
    assert main(["detect", *arguments.split(), "--header-ids", "--outputs", "tables", "-o", str(output_directory)]) == 0
    return {row["seriesuid"]: row for row in rows(output_directory / "scans.csv")}


def apply_correction(scan_id, action, site=None):
    cells = ",".join(map(str, (scan_id, action, *SITES.get(site, ()))))
    assert main(["correct", str(OUT), table(Path("c.csv"), "seriesuid,action,coordX,coordY,coordZ", cells)]) == 0


def load_result(scan_id, output_directory=OUT):
    return Result.load(output_directory / scan_id / "findings.json")


def read_outputs(output_directory):
    scans = [row | {"seconds": ""} for row in rows(output_directory / "scans.csv")]
    results = {path.parent.name: Result.load(path).to_json() for path in output_directory.glob("*/findings.json")}
    return scans, rows(output_directory / "findings.csv"), results, sorted(contents(output_directory))


def assert_equals_fresh_run(arguments):
    shutil.rmtree(fresh := Path("fresh"), ignore_errors=True)
    for path in OUT.glob("*/corrections.json"):
        (fresh / path.parent.name).mkdir(parents=True)
        shutil.copy(path, fresh / path.parent.name)
    run_detect(arguments, fresh)
    assert read_outputs(OUT) == read_outputs(fresh)


def write_growing_nodule():
    write_visit(Path("in/2021"), SMALL, year=2021)
    write_visit(Path("in/2022"), GROWN, year=2022)


def test_second_run_keeps_earlier_scans_and_applies_its_options_to_them(capsys):
    write_growing_nodule()
    Path("in/2021/notes.txt").write_text("not a scan")
    run_detect("in/2021")
    before = contents(OUT / FIRST)
    assert run_detect("in/2022").keys() == {FIRST, SECOND, ""} and contents(OUT / FIRST) == before
    assert run_detect("in/2022 --guideline fleischner")[FIRST]["guideline"] == "fleischner"
    assert "updated to the options of this run: 1" in capsys.readouterr().err
    assert_equals_fresh_run("in --guideline fleischner")


def test_prior_and_scan_date_stay_with_their_scan_when_the_options_change():
    write_growing_nodule()
    write_visit(Path("other"), year=2021, patient=1)
    run_detect("in/2022 --prior in/2021 --scan-date 2022-04-05")
    row = run_detect("other --guideline fleischner")[SECOND]
    assert (row["lung_rads"], row["date"], row["guideline"]) == ("4B", "2022-04-05", "fleischner")
    shutil.rmtree("in/2021")
    row = run_detect("other")[SECOND]
    assert (row["status"], row["lung_rads"]) == ("ok", "4B") and "could not be brought up to date" in row["message"]


@pytest.mark.parametrize(
    ("tags", "old_path", "new_path", "old_id", "new_id"),
    [
        ({}, "a/ct", "b/renamed", FIRST, FIRST),
        (NO_UID, "a/ct", "b/ct", "ct", "ct"),
        (NO_UID, "a/ct", "b/renamed", "ct", "renamed"),
        (None, "a/ct.nii", "b/renamed.nii", "ct", "renamed"),
    ],
    ids=["uid", "no_uid", "no_uid_renamed", "volume_renamed"],
)
@pytest.mark.parametrize("copies_first", [False, True], ids=["move", "copy_then_delete"])
def test_moved_scan_keeps_its_corrections_without_a_duplicate(tags, old_path, new_path, old_id, new_id, copies_first):
    if tags is None:
        save(make_chest(GROWN), Path(old_path))
    else:
        write_visit(Path(old_path), GROWN, year=2021, **tags)
    run_detect("a")
    apply_correction(old_id, "reject", "right_upper")
    shutil.copytree("a", "b")
    Path("b", Path(old_path).name).rename(new_path)
    if copies_first:
        run_detect("b")
    for path in [path for path in Path("a").rglob("*") if path.is_file()]:
        path.unlink()  # The empty directory stays.
    ((scan_id, row),) = run_detect("b").items()
    assert scan_id.startswith(new_id) and row["lung_rads"] == "1" and len(load_result(scan_id).rejected) == 1
    assert sorted(contents(OUT)) == sorted(
        [*(f"{scan_id}/{name}.json" for name in ("corrections", "findings")), *TABLES]
    )


def test_corrections_follow_two_volumes_that_swap_their_names():
    for seed, name in enumerate("ab"):
        save(make_chest(GROWN, seed=seed), Path(f"in/{name}.nii"))
    run_detect("in")
    apply_correction("a", "reject", "right_upper")
    for source, target in ("ac", "ba", "cb"):
        os.rename(f"in/{source}.nii", f"in/{target}.nii")
    assert [row["lung_rads"] for row in run_detect("in").values()] == ["4A", "1"]
    assert_equals_fresh_run("in")


def test_duplicate_names_are_listed_once_however_they_are_given():
    for seed, name in enumerate("ab"):
        save(make_chest(seed=seed), Path(f"in/{name}/ct.nii"))
    run_detect("in/a")
    scan_ids = run_detect("in/b").keys()
    assert len(scan_ids) == 2 and run_detect("in").keys() == run_detect("in/a").keys() == scan_ids


@pytest.mark.parametrize("tags", [{}, NO_UID], ids=["uid", "no_uid"])
def test_same_files_are_one_scan_however_their_path_is_written(tags, monkeypatch):
    write_visit(Path("in"), GROWN, year=2021, **tags)
    run_detect("in")
    with monkeypatch.context() as patch:
        patch.chdir("in")
        assert len(run_detect(".", Path("../out"))) == 1
    assert [row["lung_rads"] for row in run_detect("in/000.dcm" if not tags else "in").values()] == ["4A"]


def test_two_halves_of_a_series_become_one_scan_when_given_together():
    slices = make_visit(GROWN, year=2021)
    for name, half in (("a", slices[:28]), ("b", slices[28:])):
        write_series(half, Path("in", name))
        run_detect(f"in/{name}")
    run_detect("in")
    assert_equals_fresh_run("in")


@pytest.mark.parametrize("tags", [NO_UID, {"SeriesInstanceUID": "1.2.3"}], ids=["no_uid", "same_uid"])
def test_other_patient_at_the_same_path_inherits_nothing(tags, capsys):
    write_visit(Path("in/ct"), GROWN, year=2021, **tags)
    (scan_id,) = run_detect("in")
    apply_correction(scan_id, "reject", "right_upper")
    write_visit(Path("in/ct"), GROWN, year=2021, patient=1, **tags)
    assert run_detect("in")[scan_id]["lung_rads"] == "4A" and not (OUT / scan_id / "corrections.json").exists()
    assert ".nodule-cad/superseded" in capsys.readouterr().err
    assert_equals_fresh_run("in")
    write_visit(Path("in/ct"), GROWN, year=2021, **tags)
    assert run_detect("in")[scan_id]["lung_rads"] == "1"


def test_replaced_series_leaves_but_another_exam_at_a_reused_path_does_not():
    write_visit(Path("in"), GROWN, year=2021)
    run_detect("in --follow-up")
    write_visit(Path("in"), SMALL, year=2021, series=2)
    run_detect("in")
    assert_equals_fresh_run("in --follow-up")
    write_visit(Path("in"), GROWN, year=2022)
    assert [row["lung_rads"] for row in run_detect("in").values()] == ["3", "4B"]


@pytest.mark.parametrize("tags", [{"PatientID": "other"}, {"StudyDate": "20230301"}], ids=["patient_id", "date"])
def test_header_corrected_in_place_updates_both_visits_and_keeps_corrections(tags):
    write_growing_nodule()
    run_detect("in --follow-up")
    apply_correction(FIRST, "accept", "right_upper")
    write_visit(Path("in/2021"), SMALL, year=2021, **tags)
    assert run_detect("in/2022")[SECOND]["lung_rads"] == "4A" and load_result(FIRST).findings[0].review == "accepted"
    assert_equals_fresh_run("in --follow-up")


def test_patients_table_in_force_is_the_last_given_as_it_is_now():
    for name, lesions in (("a", SMALL), ("b", GROWN)):
        save(make_chest(lesions, seed=ord(name)), Path(f"in/{name}.nii"))
    header, first, second = "seriesuid,patient,date", "a,Ann,2021-03-01", "b,Ann,2022-03-01"
    table(Path("p.csv"), header, first, second)
    run_detect("in/a.nii --follow-up --patients p.csv")
    assert run_detect("in/b.nii")["b"]["lung_rads"] == "4B"
    table(Path("p.csv"), header, second)
    scans = run_detect("in/b.nii")
    assert (scans["a"]["date"], scans["a"]["patient"][:8], scans["b"]["lung_rads"]) == ("", "unknown-", "4A")
    assert_equals_fresh_run("in --follow-up --patients p.csv")
    os.remove("p.csv")
    assert run_detect("in")["b"]["patient"] == "Ann"
    table(Path("empty.csv"), header)
    run_detect("in --patients empty.csv")
    assert_equals_fresh_run("in --follow-up")


def test_scan_keeps_the_rows_of_its_own_table_until_that_table_is_edited():
    for name, lesions in (("a", SMALL), ("b", GROWN)):
        save(make_chest(lesions, seed=ord(name)), Path(f"in/{name}.nii"))
    header, first, second = "seriesuid,patient,date,age", "a,Ann,2021-03-01,", "b,Ann,2022-03-01,"
    run_detect(f"in/a.nii --follow-up --patients {table(Path('a.csv'), header, first)}")
    assert (
        run_detect(f"in/b.nii --patients {table(Path('b.csv'), header, second, ',Ann,,70')}")["b"]["lung_rads"] == "4B"
    )
    table(Path("b.csv"), header, second)
    run_detect("in")
    assert_equals_fresh_run(f"in --follow-up --patients {table(Path('both.csv'), header, first, second)}")
    scans = run_detect(f"in/b.nii --patients {table(Path('a.csv'), header, second)}")
    assert (scans["a"]["date"], scans["b"]["lung_rads"]) == ("", "4A")


def test_missing_prior_never_lowers_a_result_and_converges_when_it_returns():
    write_growing_nodule()
    write_visit(Path("other"), year=2021, patient=1)
    assert run_detect("in --follow-up")[SECOND]["lung_rads"] == "4B"
    os.rename("in/2021", "away")
    table(Path("p.csv"), "seriesuid,patient,age", f"{SECOND},Ann,70")
    scans = run_detect("in --patients p.csv")
    assert [(row["status"], row["lung_rads"], row["patient"]) for row in scans.values()] == [
        ("ok", "3", "Ann"),
        ("ok", "4B", "Ann"),
    ]
    assert load_result(FIRST).patient == "Ann" and "could not be brought up to date" in scans[FIRST]["message"]
    os.rename("away", "in/2021")
    run_detect("other")
    assert_equals_fresh_run("in other --follow-up --patients p.csv")


def test_later_visit_is_recomputed_when_only_the_voxels_of_its_prior_change():
    write_visit(Path("in/2021"), year=2021)
    write_visit(Path("in/2022"), GROWN, year=2022)
    run_detect("in --follow-up")
    write_series(make_visit(year=2021)[:28], Path("in/2021"))
    for path in sorted(Path("in/2021").iterdir())[28:]:
        path.unlink()
    run_detect("in")
    assert load_result(SECOND).findings[0].change.status == "not compared"
    assert_equals_fresh_run("in --follow-up")


def test_kept_result_loses_the_sightings_of_a_scan_that_was_reassigned_to_another_patient():
    write_growing_nodule()
    run_detect("in --follow-up")
    shutil.rmtree("in/2022")
    write_visit(Path("in/2023"), GROWN, year=2023)
    third = get_series_uid(2023)
    table(Path("p.csv"), "seriesuid,patient", f"{FIRST},Bob", f"{SECOND},Ann", f"{third},Ann")
    run_detect("in --patients p.csv")
    for scan_id in (SECOND, third):
        assert load_result(scan_id).lung_rads == "4B" and FIRST not in (OUT / scan_id / "findings.json").read_text()


def test_stable_result_survives_a_move_after_its_prior_was_deleted():
    for year in (2021, 2022):
        write_visit(Path(f"in/{year}"), SMALL, year=year)
    run_detect("in --follow-up")
    stored = load_result(SECOND)
    shutil.rmtree("in/2021")
    os.rename("in", "moved")
    assert run_detect("moved")[SECOND]["lung_rads"] == "2" and load_result(SECOND) == stored


def test_scan_leaves_when_its_images_and_its_result_directory_are_removed():
    write_growing_nodule()
    run_detect("in --follow-up")
    shutil.rmtree(OUT / FIRST)
    assert run_detect("in/2022")[FIRST]["status"] == "ok"
    shutil.rmtree(OUT / FIRST)
    shutil.rmtree("in/2021")
    run_detect("in")
    assert_equals_fresh_run("in --follow-up")


def test_interrupt_at_any_file_operation_is_completed_by_a_run_on_another_scan(monkeypatch):
    """The interrupted run renames a corrected prior, so it moves a result directory and updates a later visit."""
    write_visit(Path("in/old"), SMALL, year=2021, **NO_UID)
    write_visit(Path("in/2022"), GROWN, year=2022)
    run_detect("in --follow-up")
    apply_correction("old", "accept", "right_upper")
    os.rename("in/old", "in/new")
    shutil.copytree(OUT, "before")
    states = [(run_detect(arguments), read_outputs(OUT))[1] for arguments in ("in/2022", "in/new")]
    assert_equals_fresh_run("in --follow-up")
    for interrupt_index in count(step=3):
        shutil.rmtree(OUT)
        shutil.copytree("before", OUT)
        if not run_until_interrupted("in/new", interrupt_index, monkeypatch):
            break
        is_recorded = Path(OUT, ".nodule-cad/journal.json").exists() or Path(OUT, "new").exists()
        run_detect("in/2022")
        assert read_outputs(OUT) == states[is_recorded], interrupt_index
    assert interrupt_index > 10


def run_until_interrupted(arguments, interrupt_index, monkeypatch):
    """Raise KeyboardInterrupt from the rename with `interrupt_index` on. Return whether the run reached it."""
    call_indices = count()

    def make_interruptible(rename):
        def rename_or_interrupt(source, target):
            if next(call_indices) >= interrupt_index:
                raise KeyboardInterrupt
            rename(source, target)

        return rename_or_interrupt

    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(os, name, make_interruptible(getattr(os, name)))
        try:
            run_detect(arguments)
        except (KeyboardInterrupt, AssertionError):
            return True
    return False


@pytest.mark.parametrize(("old_mode", "expected_mode"), [(0o755, 0o700), (0o2775, 0o2770)])
def test_private_directory_is_closed_to_other_users(old_mode, expected_mode):
    (private_directory := OUT / ".nodule-cad").mkdir(parents=True)
    private_directory.chmod(old_mode)
    write_visit(Path("in"), year=2021)
    run_detect("in")
    assert stat.S_IMODE(private_directory.stat().st_mode) == expected_mode
