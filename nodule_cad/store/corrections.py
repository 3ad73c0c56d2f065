"""A reader's corrections of one scan, in `corrections.json` beside its result. The list only ever grows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, get_args

from data_prep.errors import InputError
from data_prep.files import read_json, write_json
from data_prep.geometry import as_point
from nodule_cad import options
from nodule_cad.store.results import BENIGN, LOBE_NAMES, Candidate, Result, Texture
from nodule_cad.store.signature import Signature

FILE = "corrections.json"
FORMAT, FORMAT_VERSION = "nodule-cad corrections", 2
SIZES_MM = (1, 200)

Action = Literal["accept", "reject", "add", "edit", "resolve", "infection", "reviewed", "undo"]
FINDING_ACTIONS = ("accept", "reject", "add", "edit")
SIGNED_ACTIONS = ("infection", "reviewed")


@dataclass(frozen=True, kw_only=True)
class Correction:
    """What a reader did in one `step`, which is undone as a whole. `images` is the checksum of the scan's voxels.

    `mark` is the place and the size that the finding is outlined from. `changes` are for `edit`.
    For `resolve`, `mark` is that of the nodule in the scan `prior_seriesuid`. `signature` is for `SIGNED_ACTIONS`.
    """

    action: Action
    mark: Candidate | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    undoes: int | None = None
    step: int = 0
    time: str = ""
    images: str = ""
    prior_seriesuid: str = ""
    signature: Signature | None = None

    def __post_init__(self) -> None:
        action = options.one_of("action", self.action, get_args(Action))
        if (action in (*FINDING_ACTIONS, "resolve")) != (self.mark is not None):
            raise InputError(f"the place does not suit the action {self.action}.")
        words = {"texture": get_args(Texture), "lobe": LOBE_NAMES, "benign": BENIGN}
        for name, value in self.changes.items():
            if options.one_of("a change", name, ("size_mm", "solid_mm", *words)) in words:
                options.one_of(name, value, words[name])
            else:
                options.number(name, value, *SIZES_MM)


@dataclass(frozen=True)
class Corrections:
    """Oldest first."""

    log: tuple[Correction, ...] = ()

    @property
    def revision(self) -> int:
        return self.log[-1].step if self.log else 0

    @property
    def in_effect(self) -> list[Correction]:
        undone = {one.undoes for one in self.log}
        return [one for one in self.log if one.action != "undo" and one.step not in undone]

    def with_step(self, corrections: Sequence[Correction], images: str) -> Corrections:
        stamp: dict[str, Any] = {"step": self.revision + 1, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        return Corrections((*self.log, *(replace(one, images=images, **stamp) for one in corrections)))

    def with_signature(self, result: Result, first_step: int = 0) -> Corrections:
        """Record `result` in each unsigned sign-off in effect, from `first_step` up to `result.revision`."""
        signature = Signature.from_result(result)
        unsigned = [
            correction for correction in self._get_unsigned() if first_step <= correction.step <= result.revision
        ]
        return Corrections(
            tuple(
                replace(correction, signature=signature) if correction in unsigned else correction
                for correction in self.log
            )
        )

    def _get_unsigned(self) -> list[Correction]:
        return [
            correction
            for correction in self.in_effect
            if correction.action in SIGNED_ACTIONS and correction.signature is None
        ]

    def save(self, folder: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, "corrections": list(map(asdict, self.log))}
        folder.mkdir(exist_ok=True)
        write_json(folder / FILE, content)

    @classmethod
    def load(cls, directory: Path) -> Corrections:
        """Read a scan's corrections. A version 1 sign-off has no signature, and gets that of the stored result."""
        corrections = cls._read(directory)
        if corrections._get_unsigned():
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # No readable result.
                return corrections.with_signature(Result.load(directory / "findings.json"))
        return corrections

    @classmethod
    def migrate(cls, directory: Path) -> Corrections:
        """Load the corrections, and save any signatures that `load` added. Call it before replacing the result."""
        if (corrections := cls.load(directory)) != cls._read(directory):
            corrections.save(directory)
        return corrections

    @classmethod
    def _read(cls, directory: Path) -> Corrections:
        """A file that cannot be read is refused, so that a reader's work is never passed over."""
        try:
            content = read_json(directory / FILE)
            if content["format"] != FORMAT or content["format_version"] > FORMAT_VERSION:
                raise ValueError("another format")
            return cls(tuple(map(_parse_correction, content["corrections"])))
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"its {FILE} is damaged, or from a later release. Restore the file, or upgrade nodule-cad."
            ) from error


def _parse_correction(row: dict[str, Any]) -> Correction:
    signature = Signature.from_json(row["signature"]) if row.get("signature") else None
    return Correction(**{**row, "mark": _mark(row["mark"]), "signature": signature})


def _mark(row: dict[str, Any] | None) -> Candidate | None:
    return None if row is None else Candidate(**{**row, "center_lps_mm": as_point(row["center_lps_mm"])})
