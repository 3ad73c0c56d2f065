"""The bundles and their zips, with MONAI's own tools."""

import hashlib
import re
import sys
import sysconfig
import tomllib
import zipfile

import monai.bundle
import onnxruntime
import pytest
import torch
from support import BUNDLES, ROOT, around_nodule, assert_at, centers, python, read_json, rows, run_bundle, save

from data_prep.geometry import Grid
from data_prep.phantom import NODULES
from data_prep.volume import normalize
from nodule_cad import InputError
from nodule_cad.store.layout import BUNDLES as NAMES
from nodule_cad.store.layout import FINDERS, PARTS, PIPELINE, WEIGHTS
from nodule_cad.store.networks import build_part, trained
from nodule_cad.store.weights import part_of, read_weights
from nodule_cad.tools.pack import pack

each_bundle = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def zips(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("zips"))[0].parent


@pytest.fixture(scope="module")
def unpacked(zips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("downloaded")
    for name in NAMES:
        monai.bundle.download(name=name, url=(zips / f"{name}.zip").as_uri(), bundle_dir=folder, progress=False)
    return folder


def files(root, name, config="inference.json"):
    return {
        "meta_file": str(root / name / "configs" / "metadata.json"),
        "config_file": str(root / name / "configs" / config),
    }


def without_the_package(*arguments, **options):
    """Python with the dependencies on its path, but not the checkout, which only a .pth file puts there."""
    return python("-S", *arguments, PYTHONPATH=sysconfig.get_path("purelib"), **options)


@each_bundle
def test_metadata_fits_monais_schema(name):
    monai.bundle.verify_metadata(
        files(BUNDLES, name)["meta_file"], filepath=ROOT / "tests" / "monai" / "meta_schema_20240725.json"
    )


@each_bundle
def test_the_network_fits_its_metadata_and_the_configs_have_all_properties(name):
    monai.bundle.verify_net_in_out("network_def", **files(BUNDLES, name), n=2, device="cpu")
    for kind in ("inference", "train"):
        workflow = monai.bundle.ConfigWorkflow(**files(BUNDLES, name, f"{kind}.json"), workflow_type=kind)
        workflow.initialize()
        assert workflow.check_properties() == []


@each_bundle
def test_training_and_inference_define_the_same_network(name):
    inference, train = (read_json(BUNDLES / name / "configs" / file) for file in ("inference.json", "train.json"))
    assert all(inference.get(key) == train.get(key) for key in ("network_def", "stage"))


@each_bundle
def test_the_metadata_and_the_zip_list_every_dependency(name, unpacked):
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert (unpacked / name / "requirements.txt").read_text().split() == wanted
    metadata = read_json(BUNDLES / name / "configs" / "metadata.json")
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in wanted}
    assert names == {"torch", "monai", "numpy", *metadata["required_packages_version"]}
    assert "pylibjpeg-libjpeg" not in names  # It is under the GPL.
    logits = metadata["network_data_format"]["outputs"]["pred"]
    assert len(logits["channel_def"]) == logits["num_channels"]


@each_bundle
def test_load_returns_the_trained_weights(name, unpacked):
    state = monai.bundle.load(name, bundle_dir=unpacked).state_dict()
    for part, bundle in PARTS.items():
        if name == bundle or (name == PIPELINE and part in FINDERS):
            torch.testing.assert_close(
                part_of(state, part) if name == PIPELINE else state, read_weights(BUNDLES / bundle / WEIGHTS)
            )


def test_zips_are_reproducible_and_carry_their_checksums(zips, tmp_path):
    for path in pack(tmp_path):
        assert path.read_bytes() == (zips / path.name).read_bytes()
        with zipfile.ZipFile(path) as archive:
            listed = dict(
                line.split("  ")[::-1] for line in archive.read(f"{path.stem}/SHA256SUMS").decode().splitlines()
            )
            assert {"LICENSE", WEIGHTS, "nodule_cad/cli.py", "docs/README.md"} <= listed.keys()
            assert len(listed) == len(archive.namelist()) - 1
            assert all(
                hashlib.sha256(archive.read(f"{path.stem}/{name}")).hexdigest() == sha for name, sha in listed.items()
            )


@each_bundle
def test_a_zip_runs_with_only_the_dependencies(name, unpacked, phantom_file, tmp_path):
    arguments = (
        "--bundle_root",
        unpacked / name,
        "--config_file",
        files(unpacked, name)["config_file"],
        "--dataset_dir",
        phantom_file,
    )
    without_the_package("-m", "monai.bundle", "run", *arguments, "--output_dir", "out", cwd=tmp_path)
    assert (tmp_path / "out" / "chest" / "lungs.nii.gz").is_file()
    assert (tmp_path / "out" / "chest" / "lobes.nii.gz").is_file() == (name not in (PARTS["lung"], PARTS["candidate"]))
    if name not in (PARTS["lung"], PARTS["lobes"]):
        assert_at(centers(rows(tmp_path / "out" / "candidates.csv")), [nodule.center_lps_mm for nodule in NODULES], 2)


def test_two_versions_of_the_code_in_one_process_are_an_error(zips, phantom_file, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    zipfile.ZipFile(zips / f"{PIPELINE}.zip").extractall(tmp_path)
    (tmp_path / PIPELINE / "nodule_cad" / "version.py").write_text('__version__ = "9"\n')
    with pytest.raises(InputError, match="another version of the nodule-cad code"):
        run_bundle(PIPELINE, "inference.json", root=tmp_path, dataset_dir=phantom_file, output_dir=tmp_path / "out")


def test_a_yaml_overlay_works(phantom, tmp_path):
    (tmp_path / "mine.yaml").write_text("mode: joint3d\nsearch_region: whole\nthreshold: 0.25\n")
    crop = save(around_nodule(phantom), tmp_path / "crop.nii")
    run_bundle(PIPELINE, "inference.json", tmp_path / "mine.yaml", dataset_dir=crop, output_dir=tmp_path)
    result = read_json(tmp_path / "crop" / "findings.json")
    assert (result["mode"], result["threshold"], len(result["findings"])) == ("joint3d", 0.25, 1)


@pytest.mark.parametrize("part", PARTS)
def test_exports_equal_pytorch_at_another_size(part, phantom, tmp_path):
    name = PARTS[part]
    channels = read_json(BUNDLES / name / "configs" / "metadata.json")["network_data_format"]["inputs"]["image"][
        "num_channels"
    ]
    grid = Grid.centered((channels if channels > 1 else 24, 48, 80), NODULES[0].center_lps_mm)
    image = normalize(phantom.resample(grid))[(None,) * (1 + (channels == 1))]
    if part == "lobes":
        image = normalize(phantom.resample(Grid.centered((16, 48, 80), NODULES[0].center_lps_mm, 2)))
        image = torch.stack([image, (image < 0.3).float()])[None]
    with torch.no_grad():
        expected = trained(build_part(part, BUNDLES / name)[0], BUNDLES / name).eval()(image)
    common = {"net_id": "network_def", "ckpt_file": str(BUNDLES / name / WEIGHTS), **files(BUNDLES, name)}
    monai.bundle.ckpt_export(filepath=str(tmp_path / "model.ts"), **common)
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.ts").eval()(image), expected, atol=1e-3, rtol=1e-3)
    monai.bundle.onnx_export(
        filepath=str(tmp_path / "model.onnx"), args_file=str(BUNDLES / name / "configs" / "onnx.yaml"), **common
    )
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": image.numpy()})
    torch.testing.assert_close(torch.from_numpy(exported), expected, atol=1e-3, rtol=1e-3)
