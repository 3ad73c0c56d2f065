"""A test archive: Orthanc with its DICOMweb plugin, on 127.0.0.1."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import requests

from data_prep.errors import InputError
from data_prep.files import make_output_folder, read_json_object, write_json
from data_prep.reading.containers import Opener
from data_prep.reading.discovery import discover
from nodule_cad.tools.ports import HOST, refuse_taken

_NAME = "nodule-cad test archive"
_PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
_START_SECONDS = 30


class Orthanc(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


def program() -> str | None:
    return (
        shutil.which("Orthanc", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin") if _PLUGIN.exists() else None
    )


@contextmanager
def running(folder: Path, port: int, **settings: Any) -> Iterator[Orthanc]:
    """It keeps its files in `folder`, and answers nobody but this machine. `settings` are Orthanc's own."""
    if (orthanc := program()) is None:
        raise InputError("Orthanc is not installed. On Debian or Ubuntu: apt install orthanc orthanc-dicomweb")
    config = folder.absolute() / "orthanc.json"
    if folder.is_dir() and any(folder.iterdir()) and read_json_object(config).get("Name") != _NAME:
        raise InputError(f"{folder} is not empty, and is no test archive. Choose a new folder.")
    refuse_taken(port)
    make_output_folder(folder)
    own = {"Name": _NAME, "HttpPort": port, "RemoteAccessAllowed": False, "DicomServerEnabled": False}
    own |= {"StorageDirectory": "storage", "SyncStorageArea": False, "Plugins": [str(_PLUGIN)]}
    write_json(config, own | settings)
    with subprocess.Popen([orthanc, f"--logfile={config.with_suffix('.log')}", config]) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while "HTTP server listening" not in _log(config):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise InputError(f"Orthanc did not start. See {config.with_suffix('.log')}.")
                time.sleep(0.05)
            yield Orthanc(f"http://{HOST}:{port}/dicom-web", process)
        finally:
            process.terminate()
            process.wait()
            with suppress(FileNotFoundError):
                config.with_suffix(".log").replace(config.with_suffix(".last.log"))


def fill(url: str, roots: Sequence[Path]) -> int:
    """Upload the DICOM scans under the roots as they are. Returns the number of files."""
    files = [file for source in discover(*roots).sources for file in source.files] if roots else []
    with Opener() as opener, requests.Session() as session:
        session.trust_env = False
        for file in files:
            with opener.open(file) as stream:
                if not session.post(url.replace("/dicom-web", "/instances"), data=stream.read(), timeout=60).ok:
                    raise InputError(f"Orthanc did not take {file.location}.")
    return len(files)


def _log(config: Path) -> str:
    file = config.with_suffix(".log")
    return file.read_text(errors="replace") if file.exists() else ""
