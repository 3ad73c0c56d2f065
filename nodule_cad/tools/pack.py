"""One self-contained, reproducible zip for each bundle."""

import hashlib
import json
import os
import tomllib
import zipfile
from pathlib import Path

from data_prep.files import atomic, make_output_folder
from data_prep.ownership import refuse_in_the_way
from nodule_cad.engines.training.model_cards import METADATA, render_provenance_files
from nodule_cad.store.layout import (
    BUNDLES,
    CALIBRATION,
    CODE_ROOT,
    FINDERS,
    PARTS,
    PIPELINE,
    RANGES,
    WEIGHTS,
    code_files,
    find_bundle,
    shipped_bundles,
)
from nodule_cad.store.networks import Networks, build_part, load_part, load_trained
from nodule_cad.store.trained_on import TrainedOn
from nodule_cad.store.upgrade import upgraded_configs
from nodule_cad.store.weights import part_of, serialized

_FOLDERS = {"configs": (".json", ".yaml", ".conf"), "docs": (".md", ".png")}
_TIME = (1980, 1, 1, 0, 0, 0)


def bundle_files(bundles: Path | None) -> dict[str, dict[str, bytes]]:
    """Each bundle's files by path, with the others inside it. Weights that do not load are never passed on."""
    pipeline = find_bundle(PIPELINE, bundles)
    networks = Networks.of(pipeline)
    trained_on = load_trained(networks, pipeline)
    own = {name: _own_files(find_bundle(name, pipeline)) for name in BUNDLES}
    metadata = {name: json.loads(own[name][METADATA]) for name in BUNDLES}  # An earlier release's is upgraded by now.
    for name, texts in render_provenance_files(pipeline, metadata_by_name=metadata).items():
        own[name] |= {path: text.encode() for path, text in texts.items()}
    weights = {PARTS[part]: serialized(part_of(networks.state_dict(), part)) for part in FINDERS}
    load_part(lobes := build_part("lobes", pipeline)[0], "lobes", pipeline)
    weights[PARTS["lobes"]] = serialized(lobes.state_dict())
    licence = next(path for path in (shipped_bundles() / "LICENSE", CODE_ROOT / "LICENSE") if path.is_file())
    made = {}
    for name in BUNDLES:
        files = {**own[name], "LICENSE": licence.read_bytes()}
        for other in set(BUNDLES) - {name}:
            files |= {f"bundles/{other}/{path}": content for path, content in own[other].items()}
            if name != PIPELINE != other or other == PARTS["lobes"]:
                files[f"bundles/{other}/{WEIGHTS}"] = weights[other]
        if name == PIPELINE:
            files |= {f"models/{path}": text for path, text in trained_on.files_to_share().items()}
        made[name] = {**files, WEIGHTS: weights.get(name) or serialized(networks.state_dict())}
    return made


def pack(output: Path, bundles: Path | None = None) -> list[Path]:
    make_output_folder(output)
    zips = [output / f"{name}.zip" for name in BUNDLES]
    refuse_in_the_way([path for path in zips if os.path.lexists(path) and not _is_our_zip(path)])
    code = {path.relative_to(CODE_ROOT).as_posix(): path.read_bytes() for path in code_files(CODE_ROOT)}
    for name, files in bundle_files(bundles).items():
        files = dict(sorted({**files, **code, "requirements.txt": "\n".join((*requirements(), "")).encode()}.items()))
        files["SHA256SUMS"] = "".join(
            f"{hashlib.sha256(data).hexdigest()}  {path}\n" for path, data in files.items()
        ).encode()
        with atomic(output / f"{name}.zip") as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for path, data in files.items():
                entry = zipfile.ZipInfo(f"{name}/{path}", _TIME)
                entry.create_system, entry.external_attr = 3, 0o100644 << 16
                archive.writestr(entry, data, zipfile.ZIP_STORED if path.endswith(".pt") else zipfile.ZIP_DEFLATED)
    return zips


def requirements() -> list[str]:
    """The one list is that of pyproject.toml. A wheel carries that file, and a zip the list."""
    for folder in (shipped_bundles(), CODE_ROOT):
        if (folder / "pyproject.toml").is_file():
            return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    return (CODE_ROOT / "requirements.txt").read_text(encoding="utf-8").split()


def _is_our_zip(path: Path) -> bool:
    if path.is_symlink() or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return {f"{path.stem}/SHA256SUMS", f"{path.stem}/nodule_cad/version.py"} <= set(archive.namelist())


def _own_files(root: Path) -> dict[str, bytes]:
    """Only the kinds of file that a bundle consists of, so that no stray scan or log is shared."""
    files = {
        f"{folder}/{path.name}": path.read_bytes()
        for folder, suffixes in _FOLDERS.items()
        for path in (root / folder).glob("*")
        if path.suffix in suffixes and not path.name.startswith((".", "monailabel_"))
    }
    files |= {f"configs/{name}": content for name, content in upgraded_configs(root).items()}
    files |= {name: (root / name).read_bytes() for name in (CALIBRATION, RANGES) if (root / name).is_file()}
    if (trained_on := TrainedOn.read([root / "models"])).patients:
        files |= {f"models/{name}": text for name, text in trained_on.files_to_share().items()}
    return files
