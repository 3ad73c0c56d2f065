"""The files at the top of an output folder, which list its scans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import InputError
from data_prep.files import write_text
from data_prep.ownership import Ledger, ledger_of, staging
from nodule_cad.store.results import NOTICE, Outcome
from nodule_cad.writers.tables import TABLES, is_our_table, write_tables

INDEX = "index.html"
OVERVIEW_FILES = (*TABLES, INDEX)


@dataclass(frozen=True)
class Overview:
    """`names` are those of `OVERVIEW_FILES` that this run writes."""

    output: Path
    names: tuple[str, ...]

    def in_the_way(self) -> list[Path]:
        return self._ledger.in_the_way(self.names)

    def withdraw(self) -> None:
        """Tables from an earlier run must not pass for this one's, should it be killed."""
        self._ledger.remove(OVERVIEW_FILES)

    def write(self, outcomes: Sequence[Outcome]) -> None:
        try:
            with staging(self.output, ".overview") as staged:
                write_tables(outcomes, staged, self.names)
                if INDEX in self.names:
                    from nodule_cad.writers.index import index_page

                    write_text(staged / INDEX, index_page(outcomes))
                self._ledger.replace([staged / name for name in reversed(self.names)])
        except OSError as error:
            raise InputError(
                f"Cannot write the tables in {self.output} ({error.strerror}). Make room and run again."
            ) from error

    @property
    def _ledger(self) -> Ledger:
        return ledger_of(self.output, "detect", self._recognizes)

    def _recognizes(self, path: Path) -> bool:
        """Anyone's table of marks may have our columns, so it counts only beside our list of scans."""
        if path.name == INDEX:
            return bears_notice(path)
        return is_our_table(path) and is_our_table(self.output / TABLES[0])


def bears_notice(path: Path) -> bool:
    return NOTICE.encode() in path.read_bytes()
