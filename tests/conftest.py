import os
import shutil
import subprocess
import tarfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from stub_networks import install_stubs
from support import HEADER, RELEASE, ROOT, SHARED, listed, python, save, save_with_itk, table

from data_prep.phantom import NODULES, chest_phantom, made_up_lobes, paint_ellipsoid
from data_prep.reading.discovery import read_scan
from data_prep.volume import Volume
from nodule_cad import Detector
from nodule_cad.cli import main
from nodule_cad.memory import tune_process

tune_process()  # As the commands do. Without it, much of the time goes to page faults.


@pytest.fixture(scope="session", autouse=True)
def own_key(tmp_path_factory):
    """Packing must not leave a key in the home folder of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NODULE_CAD_KEY", str(tmp_path_factory.mktemp("key") / "key"))
        yield


@pytest.fixture(scope="session")
def release_at(tmp_path_factory):
    """Gives the folder with the code and the bundles of a commit, from the repository's history."""

    @cache
    def checked_out(commit):
        folder = tmp_path_factory.mktemp("released")
        command = ["git", "-C", ROOT, "archive", "-o", folder / "code.tar", commit]
        if not (ROOT / ".git").exists() or subprocess.run(command, capture_output=True).returncode:
            pytest.skip("needs the repository's history")
        with tarfile.open(folder / "code.tar") as archive:
            archive.extractall(folder, filter="data")
        return folder

    return checked_out


@pytest.fixture(scope="session")
def released(release_at):
    """Runs Python with version 0.1, or with another `commit`."""

    def run(*arguments, commit=RELEASE):
        return python(*arguments, cwd=release_at(commit), PYTHONPATH=str(release_at(commit)))

    return run


@pytest.fixture
def stub_networks():
    with install_stubs():
        yield


@pytest.fixture(scope="module")
def module_stub_networks():
    """For module-scoped fixtures. The stubs stay installed for all later tests of the module."""
    with install_stubs():
        yield


@pytest.fixture(scope="session")
def quick():
    return Detector(search_region="whole")


@pytest.fixture(scope="session")
def detector():
    return Detector()


@pytest.fixture(scope="session")
def phantom():
    return chest_phantom(spacing_kji_mm=(2.0, 1.25, 1.25))


@pytest.fixture(scope="session")
def phantom_file(phantom, tmp_path_factory):
    return save(phantom, tmp_path_factory.mktemp("phantom") / "chest.nii")


@pytest.fixture(scope="session")
def phantom_result(detector, phantom_file):
    return detector.detect(phantom_file)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("NODULE_CAD_DATA"):
        pytest.skip("NODULE_CAD_DATA is not set")
    return Path(os.environ["NODULE_CAD_DATA"])


@pytest.fixture(scope="session")
def tables():
    if not SHARED.is_dir():
        pytest.skip("the development tables are not here")
    return SHARED / "data"


@pytest.fixture(scope="session")
def lidc_folder(data):
    return data / "scans" / "LIDC-IDRI-0003"


@pytest.fixture(scope="session")
def lidc(detector, lidc_folder):
    return detector.examine(read_scan(lidc_folder))


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """Two subsets of two scans, with LUNA16's tables, lung masks and lobes. Scan c has no nodule."""
    root, lobes = tmp_path_factory.mktemp("luna16"), tmp_path_factory.mktemp("lobes")
    # The CUDA tests use it too, and a GPU machine need not have itk.
    write, header, whole = (save_with_itk, ".mhd", ".mha") if find_spec("itk") else (save, ".nii", ".nii")
    for seed, name in enumerate("abcd"):
        chest = chest_phantom(() if name == "c" else NODULES, spacing_kji_mm=(2.5, 2, 2), seed=seed)
        side = torch.from_numpy(chest.grid.points_lps_mm()[..., 0] < 0)
        lungs = Volume((((chest.data > -930) & (chest.data < -500)) * (3 + side)).short(), chest.grid)
        for folder, volume in ((f"subset{seed // 2}", chest), ("seg-lungs-LUNA16", lungs)):
            (root / folder).mkdir(exist_ok=True)
            write(volume, root / folder / f"{name}{header}")
        save(made_up_lobes(chest), lobes / f"{name}.nii")
        outlines = torch.zeros(chest.grid.shape)  # The third nodule has none.
        for nodule in () if name == "c" else NODULES[:2]:
            paint_ellipsoid(outlines, chest.grid, nodule.center_lps_mm, nodule.diameter_mm, 1)
        write(Volume(outlines.round(), chest.grid), root / f"subset{seed // 2}" / f"{name}_mask{whole}")
    table(root / "annotations.csv", HEADER, *listed("a"), *listed("b"), *listed("d"))
    table(root / "annotations_excluded.csv", HEADER, "a,50,50,0,-1")
    split = table(root / "split.csv", "seriesuid,split", "a,train", "b,dev", "c,train", "d,dev")
    options = ["--split", split, "--lobe-masks", str(lobes), "--workers", "2"]
    assert main(["prepare", str(root), *options, "-o", str(root / "prepared")]) == 0
    return root / "prepared"


@pytest.fixture(scope="session")
def vgg_file(tmp_path_factory):
    """Seeded weights in the layout of timm's and torchvision's VGG-19."""
    generator, state, channels = torch.Generator().manual_seed(0), {}, 3
    indices = (0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34)
    for index, width in zip(indices, [64] * 2 + [128] * 2 + [256] * 4 + [512] * 8, strict=True):
        state[f"features.{index}.weight"] = (
            torch.randn(width, channels, 3, 3, generator=generator) * (2 / 9 / channels) ** 0.5
        )
        state[f"features.{index}.bias"], channels = torch.zeros(width), width
    save_file(state, path := tmp_path_factory.mktemp("vgg") / "model.safetensors")
    return path


@pytest.fixture(scope="module")
def browser():
    """Debian's Chromium, which finds no host but this machine."""
    from playwright.sync_api import sync_playwright

    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--enable-unsafe-swiftshader"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium") or pytest.skip("needs chromium"), args=flags
        )


@pytest.fixture
def page(browser):
    """A test fails if one of its pages has an error, or asks for anything from outside."""
    context, faults = browser.new_context(viewport={"width": 1400, "height": 900}), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on(
        "request", lambda asked: asked.url.startswith(("file:", "http://127.0.0.1:")) or faults.append(asked.url)
    )
    yield context.new_page()
    context.close()
    assert not faults
