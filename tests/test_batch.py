import errno
import os
import shutil
import subprocess
import sys
import time

import pytest
from support import BUNDLES, around_nodule, python, rows, save, slices_of, torchrun, write_series

from nodule_cad import Detector, InputError, Result
from nodule_cad.cli import main
from nodule_cad.engines import writer_steps

WHOLE = ("--search-region", "whole", "--outputs", "tables,masks")


@pytest.fixture
def crops(phantom, tmp_path):
    for index in range(3):
        save(around_nodule(phantom, index), tmp_path / "in" / f"crop{index}.nii.gz")
    return tmp_path / "in"


def stamps(folder):
    return {path.parent.name: path.stat().st_mtime_ns for path in folder.glob("*/findings.json")}


def test_one_bad_scan_does_not_stop_the_rest(crops, tmp_path, capsys):
    (crops / "crop1.nii.gz").write_bytes(b"not a scan")
    assert main(["detect", str(crops), "-o", str(tmp_path / "out"), *WHOLE]) == 1
    table = rows(tmp_path / "out" / "scans.csv")
    assert [(row["status"], row["findings"]) for row in table] == [("ok", "1"), ("refused", ""), ("ok", "1")]
    assert table[1]["lung_rads"] == "" and not (tmp_path / "out" / "crop1").exists()
    assert "crop1.nii.gz: refused: the file is truncated or corrupt" in capsys.readouterr().err


def test_nothing_to_read_is_a_failure(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    assert main(["detect", str(tmp_path), "-o", str(tmp_path / "out")]) == 1
    assert [row["status"] for row in rows(tmp_path / "out" / "scans.csv")] == ["skipped"]


def test_only_what_changed_is_done_again(quick, phantom, crops, tmp_path):
    out = tmp_path / "out"
    first, before = quick.run(crops, out), stamps(out)
    assert quick.run(crops, out) == first and stamps(out) == before
    assert Result.load(out / "crop0" / "findings.json") == first[0].result
    save(around_nodule(phantom, 2), crops / "crop0.nii.gz")
    (out / "crop1" / "report.html").unlink()
    second = quick.run(crops, out)
    assert [name for name, stamp in stamps(out).items() if stamp == before[name]] == ["crop2"]
    assert second[0].result.findings == first[2].result.findings
    assert not any(outcome.result.findings for outcome in Detector(search_region="whole", threshold=1).run(crops, out))


def test_a_full_disk_loses_nothing(quick, crops, tmp_path, monkeypatch):
    write = writer_steps.write_markups

    def full(result, path):
        if result.seriesuid == "crop1":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(result, path)

    with monkeypatch.context() as patch:
        patch.setattr(writer_steps, "write_markups", full)
        outcomes = quick.run(crops, tmp_path / "out")
    assert [outcome.status for outcome in outcomes] == ["ok", "failed", "ok"] and "disk is full" in outcomes[1].message
    before = {name: stamp for name, stamp in stamps(tmp_path / "out").items() if name != "crop1"}
    assert all(outcome.result for outcome in quick.run(crops, tmp_path / "out"))
    assert before.items() < stamps(tmp_path / "out").items()


def test_a_killed_run_is_finished_and_torchrun_gives_the_same_tables(crops, tmp_path):
    for index in range(3, 12):
        shutil.copy(crops / f"crop{index % 3}.nii.gz", crops / f"crop{index}.nii.gz")
    out, command = tmp_path / "out", ["-m", "nodule_cad", "detect", crops, *WHOLE, "-o"]
    with subprocess.Popen([sys.executable, *command, out], env={**os.environ, "OMP_NUM_THREADS": "1"}) as process:
        while not stamps(out) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    before = stamps(out)
    assert 0 < len(before) < 12 and not (out / "scans.csv").exists()
    torchrun(*command, out)
    assert before.items() < stamps(out).items()
    python(*command, tmp_path / "alone", OMP_NUM_THREADS="1")
    for table in ("candidates.csv", "findings.csv"):
        assert rows(out / table) == rows(tmp_path / "alone" / table)
    assert [row["status"] for row in rows(out / "scans.csv")] == ["ok"] * 12


def test_namesakes_never_overwrite_each_other(quick, phantom, tmp_path):
    for index, name in enumerate("ab"):
        quick.run(save(around_nodule(phantom, index), tmp_path / name / "scan.nii"), tmp_path / "out")
    results = [Result.load(path) for path in sorted((tmp_path / "out").glob("*/findings.json"))]
    assert [round(result.findings[0].diameter_mm) for result in results] == [14, 9]
    shutil.rmtree(tmp_path / "out" / ".nodule-cad")
    assert quick.run(tmp_path / "b", tmp_path / "out")[0].seriesuid == results[1].seriesuid
    assert quick.run(tmp_path / "a", tmp_path / "out")[0].seriesuid == "scan"


def test_several_paths_are_one_batch(crops, tmp_path):
    paths = [str(crops / name) for name in ("crop0.nii.gz", "crop2.nii.gz", "crop0.nii.gz")]
    assert main(["detect", *paths, "-o", str(tmp_path / "out"), *WHOLE]) == 0
    assert [row["seriesuid"] for row in rows(tmp_path / "out" / "findings.csv")] == ["crop0", "crop2"]


def test_earlier_output_in_the_tree_is_not_a_scan(quick, phantom, tmp_path):
    write_series(slices_of(around_nodule(phantom)), tmp_path / "series")
    quick.run(tmp_path, tmp_path / "first")
    assert [outcome.status for outcome in quick.run(tmp_path, tmp_path / "second") if outcome.status != "skipped"] == [
        "ok"
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("series", ["../../escape", "=HYPERLINK(1)", "<script>alert(1)</script>"])
def test_header_text_stays_text_and_names_stay_out(quick, phantom, tmp_path, series, capsys):
    write_series(slices_of(around_nodule(phantom), SeriesInstanceUID=series), tmp_path / "in")
    out = tmp_path / "deep" / "out"
    (outcome,) = quick.run(tmp_path / "in", out)
    assert outcome.status == "ok" and (out / outcome.seriesuid).resolve().parent == out
    assert not rows(out / "scans.csv")[0]["seriesuid"].startswith(("=", "."))
    texts = [path.read_text() for path in out.rglob("*") if path.suffix in (".csv", ".json", ".html")]
    for text in (*texts, *capsys.readouterr()):
        assert "Secret" not in text and "19510203" not in text and "<script>alert" not in text


def test_the_output_folder_is_checked_first(quick, crops):
    with pytest.raises(InputError, match="Cannot write"):
        quick.run(crops, crops / "crop0.nii.gz" / "out")


def test_paths_reach_the_bundle_as_they_were_typed(phantom, tmp_path):
    save(around_nodule(phantom), tmp_path / "scan#1.nii")
    config = BUNDLES / "lung_nodule_pipeline" / "configs" / "inference.json"
    paths = ("--dataset_dir", "scan#1.nii", "--output_dir=2024_01")
    python(
        "-m",
        "monai.bundle",
        "run",
        "--config_file",
        config,
        *paths,
        "--search_region",
        "whole",
        "--outputs",
        "tables,masks",
        cwd=tmp_path,
    )
    assert rows(tmp_path / "2024_01" / "findings.csv")[0]["seriesuid"] == "scan#1"


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "nodule_cad", "--help")
    assert "detect" in done.stdout and "torch" not in done.stderr
