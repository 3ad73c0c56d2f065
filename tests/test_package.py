"""A zip, the wheel and an install from git each work in an environment that has nothing else."""

import subprocess
import zipfile

import pytest
from support import ROOT, assert_at, centers, python, rows, slices_of, write_series

from data_prep.phantom import NODULES
from nodule_cad.tools.pack import pack

pytestmark = pytest.mark.package

OFFLINE = """
import socket, sys
socket.socket.connect = None
from nodule_cad.cli import console
assert "site-packages" in sys.modules["nodule_cad"].__file__
raise SystemExit(console())
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An environment with what the pipeline's zip asks for. torch is pinned only so that a processor build is taken."""
    folder = tmp_path_factory.mktemp("bare")
    zipfile.ZipFile(pack(folder / "zips")[-1]).extractall(folder)
    python("-m", "venv", folder / "env")
    inside = {"executable": folder / "env" / "bin" / "python", "cwd": folder}
    pinned = (ROOT / "requirements.txt").read_text().split()[0]
    python(
        "-m", "pip", "install", "-q", "--no-compile", pinned, "-r", "lung_nodule_pipeline/requirements.txt", **inside
    )
    return inside


def test_a_zip_searches_trains_and_evaluates_with_its_own_requirements(bare, phantom, prepared):
    for file in write_series(slices_of(phantom), bare["cwd"] / "series").iterdir():
        subprocess.run(["dcmcjpeg", file, file], check=True)
    jobs = {
        "inference": ("--dataset_dir", "series"),
        "train": ("--dataset_dir", prepared, "--epochs", 1, "--steps_per_epoch", 1, "--validation_steps", 1),
        "evaluate": ("--dataset_dir", prepared, "--fold", 0),
    }
    for job, options in jobs.items():
        config = f"lung_nodule_pipeline/configs/{job}.json"
        python("-m", "monai.bundle", "run", "--config_file", config, "--output_dir", job, *options, **bare)
    assert_at(centers(rows(bare["cwd"] / "inference" / "findings.csv")), [n.center_lps_mm for n in NODULES], 1)
    assert all(list(bare["cwd"].glob(name)) for name in ("inference/*/sr.dcm", "train/model.pt", "evaluate/froc.png"))


def test_a_wheel_and_git_both_install_a_working_detector(bare, phantom_file, tmp_path):
    python("-m", "build", "--wheel", "--outdir", tmp_path / "dist")
    inside = {**bare, "cwd": tmp_path}
    for index, source in enumerate((next((tmp_path / "dist").iterdir()), f"git+{ROOT.as_uri()}")):
        python("-m", "pip", "install", "--quiet", "--no-compile", source, **inside)
        python("-c", OFFLINE, "detect", phantom_file, "-o", f"out{index}", **inside)
        assert_at(centers(rows(tmp_path / f"out{index}" / "findings.csv")), [n.center_lps_mm for n in NODULES], 1)
        subprocess.run([bare["executable"].with_name("nodule-cad"), "pack", "-o", "zips"], cwd=tmp_path, check=True)
        python("-m", "pip", "uninstall", "--yes", "nodule-cad", **inside)
