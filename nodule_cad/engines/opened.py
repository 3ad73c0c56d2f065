"""Reading and searching the scans of a batch. A scan's marks are kept, so that it is searched only once."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from threading import Semaphore

from data_prep.geometry import as_point
from data_prep.reading.sources import Source
from nodule_cad.detection.marks import Mark
from nodule_cad.engines.chain import Chain, Item
from nodule_cad.store.register import Entry, Register


@dataclass(frozen=True, eq=False, kw_only=True)
class Searcher:
    """Threads share it. They take turns to read, and `searches` says how many may search at once.

    `settings` stands for all that shapes the marks besides the scan.
    """

    chain: Chain
    register: Register
    settings: str
    searches: Semaphore
    reading: Semaphore = field(default_factory=Semaphore)


@dataclass(eq=False)
class Opened:
    """The `most` scans that one thread used last stay in memory. `waited` is the time that it stood in line."""

    searcher: Searcher
    most: int = 2
    waited: float = 0.0
    _items: dict[tuple[object, ...], Item] = field(default_factory=dict)

    def loaded(self, entry: Entry, source: Source) -> Item:
        """After `preprocessing`. What is learnt of the scan later is added to the same dictionary."""
        key = (entry.id, entry.fingerprint, entry.date)
        if (item := self._items.pop(key, None)) is None:
            while len(self._items) >= self.most:
                del self._items[next(iter(self._items))]
            with self._turn(self.searcher.reading):
                item = self.searcher.chain.load(source, date.fromisoformat(entry.date) if entry.date else None)
        self._items[key] = item
        return item

    def with_lungs(self, item: Item) -> Item:
        """Its `pred` may lack the marks."""
        if "pred" not in item:
            with self._turn(self.searcher.searches):
                item.update(self.searcher.chain.resume(item))
        return item

    def searched(self, item: Item, name: str) -> Item:
        """Its marks are kept under `name`."""
        if item.get("has_marks"):
            return item
        searcher = self.searcher
        stamp = {"checksum": item["scan"].checksum, "settings": searcher.settings}
        if stamp.items() <= (kept := searcher.register.kept("marks", name)).items():
            marks = [Mark(**{**row, "center_lps_mm": as_point(row["center_lps_mm"])}) for row in kept["marks"]]
            item["pred"] = replace(self.with_lungs(item)["pred"], marks=marks)
        else:
            with self._turn(searcher.searches):
                item.update(searcher.chain.search(item))
            searcher.register.keep("marks", name, {**stamp, "marks": list(map(asdict, item["pred"].marks))})
        item["has_marks"] = True
        return item

    @contextmanager
    def _turn(self, semaphore: Semaphore) -> Iterator[None]:
        began = time.perf_counter()
        with semaphore:
            self.waited += time.perf_counter() - began
            yield
