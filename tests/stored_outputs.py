"""Save the output directories that a release writes as a test fixture, and extract such a fixture.

    python tests/stored_outputs.py CHECKOUT tests/fixtures/outputs-COMMIT.tar.xz

The archive holds the synthetic scans and three output directories, written by the code and the networks in CHECKOUT.
Absolute paths are replaced with placeholders.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from scipy import ndimage
from stub_networks import SITES, get_series_uid, make_chest
from support import python, save, slices_of, table, write_series

from data_prep.volume import Volume

LESIONS_BY_YEAR = {
    2021: {"right_upper": 9, "left_upper": 7, "left_lower": 12},
    2022: {"right_upper": 12, "left_upper": 7, "left_lower": 12},
    2023: {"right_upper": 12, "left_upper": 7, "left_lower": 12},
}
_ROOT_PLACEHOLDER, _CHECKOUT_PLACEHOLDER = "<root>", "<checkout>"
_RUN_RELEASE = """
import shutil
from unittest import mock
from nodule_cad.cli import main
from nodule_cad.engines.chain import Chain

assert main("detect scans/2021 scans/2022 scans/volume.nii --follow-up --patients patients.csv -o cohort".split()) == 0
assert main("correct cohort corrections.csv".split()) == 0
assert main("detect scans/2021 scans/volume.nii --outputs tables,markups -o plain".split()) == 0
assert main("correct plain plain-corrections.csv".split()) == 0
shutil.copytree("cohort", "interrupted")
with mock.patch.object(Chain, "search", side_effect=KeyboardInterrupt):
    assert main("detect scans/2023 -o interrupted".split()) == 1
"""


def extract_fixture(archive_path, root):
    """Extract into `root`. The checkout that the stored configs name does not exist, as after a reinstallation."""
    with tarfile.open(archive_path) as archive:
        archive.extractall(root, filter="data")
    _replace_paths(root, {_ROOT_PLACEHOLDER: str(root), _CHECKOUT_PLACEHOLDER: str(root / "uninstalled")})
    return root


def save_fixture(checkout, archive_path):
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory).resolve()
        _write_inputs(root)
        python("-c", _RUN_RELEASE, cwd=root, PYTHONPATH=str(checkout))
        shutil.copy(checkout / "bundles/lung_nodule_pipeline/models/int8_ranges.json", root)
        _replace_paths(root, {str(root): _ROOT_PLACEHOLDER, str(checkout): _CHECKOUT_PLACEHOLDER})
        with tarfile.open(archive_path, "w:xz", preset=9) as archive:
            for path in sorted(root.iterdir()):
                archive.add(path, path.name)


def _write_inputs(root):
    for year, lesions in LESIONS_BY_YEAR.items():
        uids = {"StudyInstanceUID": f"1.2.0.{year}", "SeriesInstanceUID": get_series_uid(year)}
        datasets = slices_of(_make_compressible_chest(lesions, year), StudyDate=f"{year}0301", **uids)
        write_series(datasets, root / "scans" / str(year))
    save(_make_compressible_chest({"right_lower": 10}, 0), root / "scans" / "volume.nii")
    table(root / "patients.csv", "seriesuid,patient,date,age,sex", "volume,P-0042,2022-06-01,67,F")
    first, second = get_series_uid(2021), get_series_uid(2022)
    header, points = "seriesuid,action,coordX,coordY,coordZ,size_mm", {k: str(v)[1:-1] for k, v in SITES.items()}
    reject = f"{first},reject,{points['left_upper']}"
    edit = f"{first},edit,{points['left_lower']},13"
    undone = (f"{first},reject,{points['right_upper']}", f"{first},undo")
    table(root / "corrections.csv", header, reject, edit, *undone, f"{second},reviewed")
    table(root / "plain-corrections.csv", header, reject, edit)


def _make_compressible_chest(lesions, seed):
    """Median filtering and quantization remove most of the noise, and with it most of the archive's size."""
    chest = make_chest(lesions, seed=seed)
    hu = torch.from_numpy(ndimage.median_filter(chest.numpy(), (1, 3, 3)))
    return Volume(((hu + 1000) / 70).round().mul(70).sub(1000).short(), chest.grid)


def _replace_paths(root, replacements):
    for path in root.glob("*/.nodule-cad/**/*.json"):
        text = path.read_text()
        for old, new in replacements.items():
            text = text.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])
        path.write_text(text)


if __name__ == "__main__":
    save_fixture(*(Path(os.path.abspath(argument)) for argument in sys.argv[1:]))
