"""The write-ahead journal of `correct`, by which a repeated command skips what an interrupted one had saved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import InputError
from data_prep.files import read_json_object
from data_prep.reading.sources import short_hash
from nodule_cad.store.corrections import Corrections
from nodule_cad.store.register import Register

_DIRECTORY = "correction-journals"


@dataclass(frozen=True)
class Journal:
    """Exists from before a command's first write until it has reported success. `key` is the input's checksum."""

    register: Register
    key: str

    @classmethod
    def from_file(cls, register: Register, path: Path) -> Journal:
        try:
            return cls(register, short_hash(path.read_bytes()))
        except OSError as error:
            raise InputError(f"Cannot read {path} ({error.strerror}). Check the path.") from error

    def get_progress(self) -> dict[str, bool]:
        """Return, for each scan of an interrupted run of this input, whether its planned corrections were saved."""
        output, planned = self.register.folder.parent, self.register.kept(_DIRECTORY, self.key).get("steps", {})
        return {
            scan_id: _list_steps(Corrections.load(output / scan_id))[: len(steps)] == steps
            for scan_id, steps in planned.items()
        }

    def write(self, planned: Mapping[str, Corrections], moves: Mapping[Path, Path]) -> None:
        """Record the `planned` corrections by scan id, and the input file's move, if there will be one."""
        earlier_moves = self.register.kept(_DIRECTORY, self.key).get("moves", {})
        content = {
            "steps": {scan_id: _list_steps(corrections) for scan_id, corrections in planned.items()},
            "moves": earlier_moves | {str(source.resolve()): target.name for source, target in moves.items()},
        }
        self.register.keep(_DIRECTORY, self.key, content)

    def delete(self) -> None:
        (self.register.folder / _DIRECTORY / f"{self.key}.json").unlink()


def find_moved_input(register: Register, path: Path) -> Path | None:
    """Return the file to which an interrupted run renamed its input `path`."""
    journals = map(read_json_object, (register.folder / _DIRECTORY).glob("*.json"))
    names = filter(None, (journal.get("moves", {}).get(str(path.resolve())) for journal in journals))
    return max(filter(Path.exists, map(path.with_name, names)), default=None)


def _list_steps(corrections: Corrections) -> list[str]:
    return [f"{correction.step} {correction.time} {correction.action}" for correction in corrections.log]
