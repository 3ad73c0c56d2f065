"""The private register of an output folder: which scans it knows, whose they are, and where their images lie."""

from __future__ import annotations

import hashlib
import hmac
import os
import secrets
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from data_prep.errors import InputError
from data_prep.files import PRIVATE_FOLDER, atomic, is_partial, read_json_object, write_json
from data_prep.reading.extent import Extent
from data_prep.reading.identity import Identity
from data_prep.reading.sources import short_hash

FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One series. `shown` is its path as it was typed, and `listed` what a table of patients said of it.

    `fingerprint` is of its files. `config` names the stored config that it was run with.
    `extent`, `lung_litres` and `is_complete` are known only if it had to be weighed against another of its study.

    Attributes:
        file_states: `Source.get_file_states` at the time of `fingerprint`. Empty for a PACS series, and in version 1.
        checksum: Of the voxels. Empty until the files of `fingerprint` were searched, and None in version 1.
        code_hash: Of the release that last processed it.
        options_hash: Of the options and weights that it was last processed with, except for the per-scan options.
        corrections_state: Size and mtime of its corrections file when it was last processed. None in version 1.
        missing_ids: The scans, possibly including this one, whose images it needed and could not read.
        warnings: About the assignment to its patient.
        table_error: Why the patients table cannot be applied to it.
        retained_facts: The part of `listed` that is from an earlier table than the one in force.
        retained_table: The path of that table. Empty if version 1 stored the rows.
    """

    id: str
    path: str
    shown: str
    fingerprint: str
    named_by_uid: bool
    refusal: str | None
    identity: Identity
    listed: dict[str, Any] = field(default_factory=dict)
    config: str = ""
    patient: str = ""
    date: str | None = None
    extent: Extent | None = None
    lung_litres: float | None = None
    is_complete: bool | None = None
    primary: bool | None = None
    status: Literal["pending", "ok", "refused", "failed", "skipped"] = "pending"
    message: str = ""
    lacks_an_output: bool = False  # It failed for that alone, so its result is sound.
    file_states: dict[str, list[int]] = field(default_factory=dict)
    checksum: str | None = None
    code_hash: str = ""
    options_hash: str = ""
    corrections_state: list[int] | None = None
    missing_ids: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    table_error: str = ""
    retained_facts: dict[str, Any] = field(default_factory=dict)
    retained_table: str = ""

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Entry:
        parts = {"identity": Identity(**row["identity"]), "extent": row["extent"] and Extent(**row["extent"])}
        return cls(**{**row, **parts})

    @property
    def has_no_lungs(self) -> bool:
        """Whether lung segmentation raised `NoLungsError`."""
        return self.lung_litres == 0 and self.is_complete is None

    @property
    def has_result(self) -> bool:
        return self.status == "ok" or (self.status == "failed" and self.lacks_an_output)


@dataclass(frozen=True, kw_only=True)
class Listing:
    """The state of the output directory as a whole. Its tables list all entries, and the `skipped` inputs.

    Each of `skipped` has an `id`, a `shown` path, a `reason`, and a `path` if it is on a disk.
    `patients_path` is the absolute path of the patients table that was last given.
    """

    is_cohort: bool = False
    header_ids: bool = False
    skipped: tuple[dict[str, str], ...] = ()
    files: tuple[str, ...] = ()
    patients_path: str | None = None

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Listing:
        """Version 1 also has `ids`, the scans of the latest run, which are ignored."""
        values = {name: value for name, value in row.items() if name in cls.__dataclass_fields__}
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        return cls(**values)


class Register:
    """It reads a file again only if that has changed."""

    def __init__(self, output: Path) -> None:
        self.folder = output / PRIVATE_FOLDER
        self._read: dict[str, tuple[int, Entry]] = {}

    @property
    def listing(self) -> Listing:
        stored = read_json_object(self.folder / "listing.json")
        if stored.pop("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError(f"{self.folder.parent} was written by a later release. Upgrade nodule-cad.")
        return Listing.from_json(stored)

    def save_listing(self, listing: Listing) -> None:
        write_json(self.folder / "listing.json", {"format_version": FORMAT_VERSION, **vars(listing)})

    def entries(self) -> dict[str, Entry]:
        folder, known, self._read = self.folder / "entries", self._read, {}
        for file in os.scandir(folder) if folder.is_dir() else ():
            if (kept := known.get(file.name)) and kept[0] == file.stat().st_mtime_ns:
                self._read[file.name] = kept
            elif not is_partial(Path(file.name)) and (row := read_json_object(Path(file.path))):
                self._read[file.name] = file.stat().st_mtime_ns, Entry.from_json(row)
        return {entry.id: entry for _, entry in self._read.values()}

    def save(self, entry: Entry) -> None:
        self._read.pop(f"{entry.id}.json", None)
        self.keep("entries", entry.id, asdict(entry))

    def delete_entry(self, scan_id: str) -> None:
        for kind in ("entries", "addresses", "marks"):
            (self.folder / kind / f"{scan_id}.json").unlink(missing_ok=True)

    def is_in_pacs(self, entry: Entry) -> bool:
        return not entry.file_states and "archive" in self.kept("addresses", entry.id)

    def get_checksum(self, entry: Entry) -> str:
        """Return the checksum of the voxels that were last searched under the entry's id, or an empty string."""
        return entry.checksum or self.kept("marks", entry.id).get("checksum", "")

    def keep(self, kind: str, name: str, content: dict[str, Any]) -> None:
        (self.folder / kind).mkdir(exist_ok=True)
        write_json(self.folder / kind / f"{name}.json", content)

    def kept(self, kind: str, name: str) -> dict[str, Any]:
        return read_json_object(self.folder / kind / f"{name}.json")

    def code(self, *identity: str) -> str:
        """Without the folder's secret key, trying every possible id does not give it back."""
        return "P-" + hmac.new(self.key, repr(identity).encode(), hashlib.sha256).hexdigest()[:12]

    @cached_property
    def key(self) -> bytes:
        if not (file := self.folder / "key").exists():
            with atomic(file) as temporary:
                temporary.touch(0o660)
                temporary.write_bytes(secrets.token_bytes(32))
        return file.read_bytes()


def name_of(config: dict[str, Any]) -> str:
    return short_hash(sorted(config.items()))
