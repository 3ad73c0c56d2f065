"""nodule-cad replaces only what it wrote, and a later mistake never costs a sound result."""

import os
import shutil

import pytest
from support import (
    BUNDLES,
    HEADER,
    around_nodule,
    contents,
    listed,
    python,
    rows,
    run_bundle,
    save,
    slices_of,
    table,
    write_series,
)

from data_prep.ownership import locked
from data_prep.training_set.cases import load_cases
from nodule_cad import Detector, InputError
from nodule_cad.cli import main
from nodule_cad.store.layout import PARTS, PIPELINE
from nodule_cad.writers import dicom

IN_A_SCANS_FOLDER = ("findings.json", "nodules.nii.gz", "seg.dcm", "sr.dcm", "report.html", "markups.mrk.json")
OUTPUTS = ("scans.csv", "candidates.csv", "findings.csv", "index.html", *(f"1.2.3/{n}" for n in IN_A_SCANS_FOLDER))


@pytest.fixture
def series(phantom, tmp_path):
    return write_series(slices_of(around_nodule(phantom), SeriesInstanceUID="1.2.3"), tmp_path / "series")


@pytest.fixture(scope="module")
def one_case(phantom_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("owned")
    annotations = table(folder / "a.csv", HEADER, *listed("chest"))
    assert main(["prepare", str(phantom_file), "--annotations", annotations, "-o", str(folder / "prepared")]) == 0
    return folder / "prepared"


def put(path, content=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def test_a_scan_is_never_replaced_by_its_own_mask(phantom, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(phantom, tmp_path / "lungs" / "lungs.nii.gz")
    before = contents(tmp_path)
    assert main(["detect", "lungs/lungs.nii.gz", "-o", "."]) == 1
    assert contents(tmp_path) == before and "lungs/lungs.nii.gz would be replaced" in capsys.readouterr().err


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_foreign_file_in_the_way_is_a_refusal_before_any_work(name, quick, series, tmp_path):
    put(tmp_path / "out" / name)
    with pytest.raises(InputError, match=f"{name} would be replaced"):
        quick.run(series, tmp_path / "out")
    assert contents(tmp_path / "out") == {name: b"mine"}


def test_foreign_files_that_are_not_in_the_way_stay(quick, series, tmp_path):
    names = ("findings.csv", "index.html", ".partial-notes", "1.2.3/seg.dcm", "1.2.3/report.html", "1.2.3/notes.txt")
    for name in names:
        put(tmp_path / "out" / name)
    for detector in (quick, Detector(search_region="whole", threshold=0.3)):
        assert detector.run(series, tmp_path / "out", outputs="masks")[0].status == "ok"
    assert {contents(tmp_path / "out")[name] for name in names} == {b"mine"}


def test_an_output_that_the_user_edited_is_theirs(quick, series, tmp_path):
    quick.run(series, out := tmp_path / "out")
    for name in OUTPUTS:
        ours = (out / name).read_bytes()
        put(out / name, ours[:-1] + b"!")
        before = contents(out)
        with pytest.raises(InputError, match=f"{name} would be replaced"):
            quick.run(series, out)
        assert contents(out) == before
        put(out / name, ours)


def test_a_link_in_the_way_is_not_ours_even_if_its_target_is(quick, series, tmp_path):
    quick.run(series, tmp_path / "first")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "index.html").symlink_to(tmp_path / "first" / "index.html")
    with pytest.raises(InputError, match="would be replaced"):
        quick.run(series, tmp_path / "out")


def test_a_copy_without_the_private_folder_is_still_ours(quick, series, tmp_path):
    quick.run(series, tmp_path / "out")
    shutil.copytree(tmp_path / "out", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert quick.run(series, tmp_path / "copy")[0].seriesuid == "1.2.3"


def test_a_run_killed_while_moving_its_files_in_is_finished(quick, series, tmp_path, monkeypatch):
    quick.run(series, tmp_path / "out")
    other, replace = Detector(search_region="whole", threshold=0.3), os.replace

    def killed(source, target):
        if str(target).endswith("1.2.3/report.html") and "staging" not in str(target):
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", killed)
        other.run(series, tmp_path / "out")
    assert other.run(series, tmp_path / "out")[0].result.threshold == 0.3
    assert set(OUTPUTS) == contents(tmp_path / "out").keys()


def test_a_later_mistake_leaves_a_sound_result(quick, phantom, series, tmp_path):
    target = save(around_nodule(phantom, 1), tmp_path / "disk" / "linked.nii")
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "linked.nii").symlink_to(target)
    first = quick.run([series, tmp_path / "links"], out := tmp_path / "out")
    before = {name: contents(out / name) for name in ("1.2.3", "linked")}
    stranger = write_series(slices_of(around_nodule(phantom, 2), PatientID="P2"), tmp_path / "stranger")
    outcomes = quick.run(series, out, prior=stranger) + quick.run(series, out, prior=target)
    target.rename(away := target.with_name("away"))
    outcomes += quick.run(tmp_path / "links", out)
    (slice_file := series / "000.dcm").unlink()
    slice_file.symlink_to(tmp_path / "nowhere")
    outcomes += quick.run(series, out)
    for outcome, cause in zip(outcomes, ("id differs", "needs dates", "be opened", "be opened"), strict=True):
        assert outcome.status == "refused" and cause in outcome.message and "an earlier run" in outcome.message
    assert {row["seriesuid"]: row["lung_rads"] for row in rows(out / "scans.csv")} == {"linked": "", "1.2.3": ""}
    assert {name: contents(out / name) for name in before} == before
    away.rename(target)
    assert quick.run(tmp_path / "links", out)[0].result == first[0].result


def test_asking_for_fewer_outputs_deletes_none(quick, series, tmp_path):
    quick.run(series, tmp_path)
    before = contents(tmp_path / "1.2.3")
    quick.run(series, tmp_path, outputs="tables")
    assert contents(tmp_path / "1.2.3") == before


def test_an_error_in_one_writer_costs_no_other_output_and_keeps_its_traceback(quick, series, tmp_path, monkeypatch):
    def broken(*_):
        raise KeyError("Secret^Name")

    with monkeypatch.context() as patch:
        patch.setattr(dicom, "_report", broken)
        (outcome,) = quick.run(series, out := tmp_path / "out")
    assert outcome.status == "failed" and "dicom" in outcome.message and "Secret" not in outcome.message
    assert set(OUTPUTS) - contents(out).keys() == {"1.2.3/seg.dcm", "1.2.3/sr.dcm"}
    assert len(rows(out / "findings.csv")) == 1
    assert "in broken" in (out / ".nodule-cad" / "errors.log").read_text()
    assert quick.run(series, out)[0].status == "ok" and set(OUTPUTS) == contents(out).keys()
    whole = contents(out / "1.2.3")
    monkeypatch.setattr(dicom, "_report", broken)
    assert Detector(search_region="whole", threshold=0.3).run(series, out)[0].status == "failed"
    assert contents(out / "1.2.3") == whole


def test_a_second_run_into_a_folder_is_refused(series, one_case, tmp_path):
    with locked(out := tmp_path / "out"):
        done = python("-m", "nodule_cad", "detect", series, "-o", out, check=False)
        assert done.returncode == 1 and "Another run is writing" in done.stderr
        for config in ("train.json", "evaluate.json"):
            split = {"split": "train"} if config == "evaluate.json" else {}
            with pytest.raises(InputError, match="Another run is writing"):
                run_bundle(PARTS["lung"], config, dataset_dir=one_case, output_dir=out, **split)
    assert not contents(out)


@pytest.mark.parametrize("name", ["manifest.json", "annotations.png", "cases/chest/image.npy"])
def test_prepare_leaves_foreign_files(name, phantom_file, tmp_path, capsys):
    put(tmp_path / "out" / name, b"{}")
    annotations = table(tmp_path / "a.csv", HEADER, *listed("chest"))
    assert main(["prepare", str(phantom_file), "--annotations", annotations, "-o", str(tmp_path / "out")]) == 1
    assert contents(tmp_path / "out") == {name: b"{}"} and "would be replaced" in capsys.readouterr().err


def test_a_mistaken_prepare_leaves_the_earlier_data(one_case, phantom_file, tmp_path):
    before, mirrored = contents(one_case), table(tmp_path / "a.csv", HEADER, *listed("chest", -1))
    assert main(["prepare", str(phantom_file), "--annotations", mirrored, "-o", str(one_case)]) == 1
    assert contents(one_case) == before and len(load_cases(one_case)) == 1


@pytest.mark.parametrize(
    ("config", "name"),
    [
        *(("train.json", name) for name in ("config.json", "last.pt", "trained_on.txt")),
        *(("evaluate.json", name) for name in ("metrics.json", "candidates.csv", "misses.png")),
    ],
)
def test_training_and_evaluation_leave_foreign_files(config, name, one_case, tmp_path):
    put(tmp_path / name, b"{}")
    split = {"split": "train"} if config == "evaluate.json" else {}
    with pytest.raises(InputError, match=f"{name} would be replaced"):
        run_bundle(PARTS["detector"], config, dataset_dir=one_case, output_dir=tmp_path, **split)
    assert contents(tmp_path) == {name: b"{}"}


def test_the_other_commands_leave_foreign_files(one_case, tmp_path, capsys):
    marks = table(tmp_path / "marks.csv", "seriesuid,coordX,coordY,coordZ,probability", "chest,0,0,0,1")
    froc = ["froc", marks, "--annotations", str(one_case.parent / "a.csv"), "--scans", marks, "--plot"]
    commands = {
        "ct.nii.gz": ["phantom", str(tmp_path / "ct.nii.gz")],
        "figure.png": [*froc, str(tmp_path / "figure.png")],
        f"{PIPELINE}.zip": ["pack", "-o", str(tmp_path)],
        f"{PARTS['lung']}/models/model.pt": ["adopt", "--data", str(one_case), "--into", str(tmp_path)],
    }
    for name, command in commands.items():
        put(tmp_path / name)
        assert main(command) == 1 and "would be replaced" in capsys.readouterr().err
        assert (tmp_path / name).read_bytes() == b"mine"
    for command in (["phantom", str(tmp_path / "new.nii.gz")], [*froc, str(tmp_path / "new.pdf")]):
        assert [main(command), main(command)] == [0, 0]
    assert not list(BUNDLES.rglob(".nodule-cad"))
