"""The product works with the lowest version of each direct dependency that pyproject.toml allows."""

import subprocess

import pydicom
import pytest
from mock_pacs import MockPacs
from stub_networks import SITES, get_series_uid, make_chest, make_visit
from support import BRIEF, ROOT, assert_at, centers, python, rows, save, save_with_itk, table, write_series

pytestmark = pytest.mark.lowest
ENVIRONMENT = ROOT / ".venv-lowest"
LESIONS = {"right_upper": 10}
SCAN_OUTPUTS = {"findings.json", "lungs.nii.gz", "lobes.nii.gz", "nodules.nii.gz", "markups.mrk.json", "report.html"}

# One process, because importing torch without cached bytecode takes longer than the commands.
RUN_COMMANDS = """
import shlex, sys
from nodule_cad.cli import main
import nodule_cad.tools.review.server
for command in sys.argv[1:]:
    assert main(shlex.split(command)) == 0, command
"""


def run_python(*arguments, cwd=ROOT):
    return python(*arguments, executable=ENVIRONMENT / "bin" / "python", cwd=cwd)


def test_every_input_format_gives_every_output(tmp_path):
    for year, syntax in ((2021, pydicom.uid.JPEG2000Lossless), (2022, pydicom.uid.JPEGLSLossless)):
        datasets = make_visit(LESIONS, year=year)
        for dataset in datasets:
            dataset.compress(syntax)
        write_series(datasets, tmp_path / "scans" / str(year))
    for path in write_series(make_visit(LESIONS, year=2023), tmp_path / "scans" / "2023").iterdir():
        subprocess.run(["dcmcjpeg", path, path], check=True)
    save(make_chest(LESIONS), tmp_path / "scans" / "nifti.nii.gz")
    save_with_itk(make_chest(LESIONS, seed=1), tmp_path / "scans" / "itk.mha")
    point = ",".join(map(str, SITES["right_upper"]))
    table(tmp_path / "corrections.csv", "seriesuid,action,coordX,coordY,coordZ,size_mm", f"nifti,edit,{point},16")
    table(tmp_path / "annotations.csv", "seriesuid,coordX,coordY,coordZ,diameter_mm", f"nifti,{point},10")
    commands = (
        "detect scans --follow-up -o out",
        "correct out corrections.csv",
        "froc out/candidates.csv --annotations annotations.csv --plot froc.png",
    )
    with MockPacs() as pacs:
        pacs.add_instances(make_visit(LESIONS, year=2024))
        pacs.inject_fault("outage", count=1)
        run_python("-c", RUN_COMMANDS, *commands, f"pacs {pacs.url} --send -o from-pacs", cwd=tmp_path)
        assert {dataset.Modality for dataset in pacs.get_instances()} == {"CT", "SEG", "SR"}

    output_directory, series_uids = tmp_path / "out", [get_series_uid(year) for year in (2021, 2022, 2023)]
    findings = rows(output_directory / "findings.csv")
    for scan_id in (*series_uids, "nifti", "itk"):
        assert_at(centers(row for row in findings if row["seriesuid"] == scan_id), [SITES["right_upper"]], 1)
        assert {path.name for path in (output_directory / scan_id).iterdir()} >= SCAN_OUTPUTS
    assert {("nifti", "16.0")} <= {(row["seriesuid"], row["size_mm"]) for row in findings}
    assert {(series_uids[-1], "stable")} <= {(row["seriesuid"], row["change"]) for row in findings}
    written = [pydicom.dcmread(output_directory / series_uids[-1] / name) for name in ("seg.dcm", "sr.dcm")]
    assert [dataset.Modality for dataset in written] == ["SEG", "SR"]
    assert (output_directory / "index.html").exists() and (tmp_path / "froc.png").exists()


def test_a_bundle_trains(tmp_path):
    save(make_chest(LESIONS), tmp_path / "scans" / "a.nii")
    save(make_chest(LESIONS, anatomy=1), tmp_path / "scans" / "b.nii")
    lines = (f"{name},{','.join(map(str, SITES['right_upper']))},10" for name in "ab")
    table(tmp_path / "annotations.csv", "seriesuid,coordX,coordY,coordZ,diameter_mm", *lines)
    table(tmp_path / "split.csv", "seriesuid,split", "a,train", "b,dev")
    command = "prepare scans --annotations annotations.csv --split split.csv --workers 1 -o prepared"
    run_python("-c", RUN_COMMANDS, command, cwd=tmp_path)
    options = {**BRIEF, "dataset_dir": tmp_path / "prepared", "output_dir": tmp_path / "run"}
    flags = (f"--{name}={value}" for name, value in options.items())
    run_python("-m", "monai.bundle", "run", "--config_file", "bundles/nodule_3d_detection/configs/train.json", *flags)
    assert (tmp_path / "run" / "model.pt").exists() and list((tmp_path / "run").rglob("events.out.tfevents.*"))
