"""Selecting the credentials in the environment that belong to a given PACS."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import requests
from requests.auth import AuthBase, HTTPBasicAuth

from data_prep.files import read_json_object, write_json

URL, TOKEN, USER, PASSWORD = (f"NODULE_CAD_PACS_{name}" for name in ("URL", "TOKEN", "USER", "PASSWORD"))
_BINDINGS_FILE = "pacs_credentials.json"


@dataclass(frozen=True)
class Credentials(AuthBase):
    """A bearer token, or else a user and password."""

    token: str = field(repr=False)
    user: str
    password: str = field(repr=False)

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if not self.token:
            return HTTPBasicAuth(self.user.encode(), self.password.encode())(request)
        request.headers["Authorization"] = f"Bearer {self.token}"
        return request


def get_credentials(url: str, private_directory: Path | None = None) -> Credentials | None:
    """Return the credentials that may be sent to the DICOMweb root `url`.

    Variables whose `URL` variable (with the same suffix, if any) is set apply to that root only.

    Args:
        url: A normalized DICOMweb root.
        private_directory: The output directory's private directory, if `url` was read from its index. Variables
            without a `URL` then apply only if `bind_credentials` recorded them for `url`. None if the user gave `url`.
    """
    for name, root in sorted(os.environ.items()):
        if name.startswith(URL) and root.strip().rstrip("/") == url:
            return _read_credentials(name.removeprefix(URL))
    if os.environ.get(URL, "").strip() or (credentials := _read_credentials("")) is None:
        return None
    if private_directory is None:
        return credentials
    binding = read_json_object(private_directory / _BINDINGS_FILE).get(url)
    return credentials if binding and binding["hash"] == _hash_credentials(credentials, binding["salt"]) else None


def bind_credentials(url: str, credentials: Credentials, private_directory: Path) -> None:
    """Record a salted hash of the `credentials` that the PACS at `url` has accepted."""
    path, salt = private_directory / _BINDINGS_FILE, os.urandom(16).hex()
    write_json(path, read_json_object(path) | {url: {"salt": salt, "hash": _hash_credentials(credentials, salt)}})


def _read_credentials(suffix: str) -> Credentials | None:
    token, user, password = (os.environ.get(name + suffix, "") for name in (TOKEN, USER, PASSWORD))
    return Credentials(token.strip(), user, password) if token.strip() or user else None


@cache
def _hash_credentials(credentials: Credentials, salt: str) -> str:
    secret = credentials.token or f"{credentials.user}:{credentials.password}"
    return hashlib.scrypt(secret.encode(), salt=bytes.fromhex(salt), n=2**14, r=8, p=1).hex()
