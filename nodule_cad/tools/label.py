"""Setting up and starting MONAI Label's `monaibundle` app with these bundles."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from data_prep.errors import InputError
from data_prep.files import make_output_folder, write_json
from data_prep.reading.archive import Archive
from data_prep.reading.archive_credentials import PASSWORD, TOKEN, USER
from nodule_cad.engines.training.model_cards import update_provenance_files
from nodule_cad.memory import KEPT_BYTES
from nodule_cad.store.layout import BUNDLES
from nodule_cad.store.upgrade import upgrade_in_place
from nodule_cad.tools.pack import bundle_files
from nodule_cad.tools.ports import HOST, refuse_taken


def set_up(app: Path, bundles: Path | None) -> None:
    sample = Path(sys.prefix) / "monailabel" / "sample-apps" / "monaibundle"
    if not sample.is_dir():
        raise InputError("MONAI Label is not installed in this environment. 'make label-env' makes one that has it.")
    if app.is_dir() and any(app.iterdir()):
        raise InputError(f"{app} is not empty, and may hold weights trained there. Choose a new folder.")
    files = bundle_files(bundles)
    make_output_folder(app)
    shutil.copytree(sample, app, dirs_exist_ok=True)
    for name, contents in files.items():
        root = app / "model" / name
        for path, data in contents.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(data)
        # MONAI Label serves whatever is in the app's models folder, so that is where training there must end up.
        in_place = {"output_dir": "$str(@bundle_root) + '/runs'", "deploy_to": "$str(@bundle_root) + '/models'"}
        write_json(root / "configs" / "train.json", {**json.loads(contents["configs/train.json"]), **in_place})


def start(app: Path, studies: str, port: int) -> NoReturn:
    """On 127.0.0.1 only, and without the calls that the app would make to model hubs."""
    if not (app / "model" / BUNDLES[-1]).is_dir():
        raise InputError(f"{app} is not set up. Run 'nodule-cad label-setup' on it first.")
    # It calls torchrun and dcmqi by their bare names, and would download dcmqi.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    studies = _archive(studies, app) if "://" in studies else _folder(Path(studies).expanduser())
    refuse_taken(port)
    present = [name for name in BUNDLES if (app / "model" / name).is_dir()]  # An earlier release set up five.
    for name in present:
        upgrade_in_place(app / "model" / name)
        update_provenance_files(app / "model" / name, app / "model" / name)
    # As `reuse_freed_memory` does for the other commands.
    os.environ |= {f"MALLOC_{name}_THRESHOLD_": str(KEPT_BYTES) for name in ("MMAP", "TRIM")}
    command = [
        sys.executable,
        "-m",
        "nodule_cad.tools.label_server",
        "start_server",
        "--host",
        HOST,
        "--port",
        str(port),
    ]
    command += ["--app", str(app.resolve()), "--studies", studies]
    for name, value in {"models": ",".join(present), "zoo_source": "local", "sam2": "false"}.items():
        command += ["--conf", name, value]
    os.execv(sys.executable, command)


def _folder(studies: Path) -> str:
    if not studies.is_dir():
        raise InputError(f"{studies} is not a folder. Give a folder of NIfTI or NRRD scans, or a DICOMweb root.")
    return str(studies.resolve())


def _archive(url: str, app: Path) -> str:
    """Check that the PACS at `url` responds, and pass its own credentials to MONAI Label."""
    archive = Archive(url)
    credentials = archive.credentials
    if credentials and credentials.token:
        raise InputError(f"MONAI Label takes no token. Unset {TOKEN}, and use {USER} and {PASSWORD}.")
    if not shutil.which("itkimage2segimage"):
        raise InputError(
            "With an archive, MONAI Label needs dcmqi. Run 'make label-env' again, or 'pip install dcmqi'."
        )
    archive.check()
    handed = {
        "USERNAME": credentials and credentials.user,
        "PASSWORD": credentials and credentials.password,
        "CACHE_PATH": app.resolve() / "cache",
    }
    os.environ |= {f"MONAI_LABEL_DICOMWEB_{name}": str(value) for name, value in handed.items() if value}
    return archive.url
