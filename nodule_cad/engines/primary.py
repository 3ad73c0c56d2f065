"""Selecting the series of a study that is followed: the thinnest inspiratory axial one that covers the lungs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from data_prep.errors import InputError, MissingImagesError, NoLungsError, Unavailable, one_line
from data_prep.lung_codes import LEFT, RIGHT
from data_prep.reading.extent import Extent
from nodule_cad.clinical import coverage
from nodule_cad.clinical.partial_volume import THIN_SLICE_MM
from nodule_cad.engines.opened import Opened
from nodule_cad.engines.scan_job import mark_without_lungs
from nodule_cad.store.register import Entry
from nodule_cad.writers.scan_folder import ScanFolder

_MIN_CHEST_EXTENT_MM = 180
_MIN_EXTRA_EXTENT_MM = 10
_MIN_LUNG_VOLUME_RATIO = 1.05


@dataclass(eq=False)
class SeriesSelector:
    """Compares the series of one day. `prior_kernel` is the ConvolutionKernel of the patient's previous visit.

    Attributes:
        entries: The series that were compared, with the `extent`, `lung_litres` and `is_complete` that were needed.
        rejected: The series that are unreadable or show no lungs, with their final status.
    """

    get_directory: Callable[[Entry], ScanFolder]
    opened: Opened
    prior_kernel: str = ""
    entries: dict[str, Entry] = field(default_factory=dict)
    rejected: dict[str, Entry] = field(default_factory=dict)
    _without_images: set[str] = field(default_factory=set)  # They have a stored result, but cannot be compared.

    def select_best(self, series: Sequence[Entry], *, prefers_corrected: bool) -> Entry | None:
        """Rank `series` by their headers, and read the images only of those that could be better than the first.

        With `prefers_corrected`, a series that has corrections is selected if it covers the lungs.
        """
        if len(series) <= 1:
            return next(iter(series), None)
        corrected_ids = {e.id for e in series if prefers_corrected and self.get_directory(e).get_corrections_state()}
        best = None
        candidates = filter(None, map(self._measure_extent, series))
        for entry in sorted(candidates, key=lambda entry: (entry.id not in corrected_ids, self._get_rank(entry))):
            if best and not (_may_cover_more(entry, best) or _may_be_deeper_inspiration(entry, best)):
                continue
            if (measured := self._measure_lungs(entry)) is None:
                continue
            if measured.is_complete and measured.id in corrected_ids:
                return measured
            if best is None or _has_more_lung(measured, best):
                best = measured
        stored = [entry for entry in series if entry.id in self._without_images]
        if stored and not (best and best.is_complete and _get_extent(best).is_axial):
            return min(stored, key=lambda entry: (not entry.primary, entry.id))
        return best

    def _measure_extent(self, entry: Entry) -> Entry | None:
        entry = self.entries.get(entry.id, entry)
        with self._record_errors(entry):
            self.entries[entry.id] = replace(entry, extent=entry.extent or self.get_directory(entry).source.extent())
            return self.entries[entry.id]
        return None

    def _measure_lungs(self, entry: Entry) -> Entry | None:
        if entry.is_complete is not None:
            return entry
        with self._record_errors(entry):
            marked = self.opened.with_lungs(self.opened.loaded(entry, self.get_directory(entry).source))["pred"]
            litres = sum(map(marked.search.lungs.litres, (RIGHT, LEFT))) if marked.search.lungs else 0
            self.entries[entry.id] = replace(entry, lung_litres=float(litres), is_complete=not coverage.gaps_of(marked))
            return self.entries[entry.id]
        return None

    def _get_rank(self, entry: Entry) -> tuple[object, ...]:
        """Lower is better. Among thin slices, the prior's kernel matters more than the thickness."""
        extent, kernel = _get_extent(entry), entry.identity.kernel
        return (
            not extent.is_axial,
            _is_small(extent),
            entry.identity.is_expiratory,
            max(extent.slice_mm, THIN_SLICE_MM),
            self.prior_kernel not in ("", kernel),
            extent.slice_mm,
            -extent.length_mm,
            kernel,
            entry.id,
        )

    @contextmanager
    def _record_errors(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except Unavailable:
            raise
        except NoLungsError as error:
            self.rejected[entry.id] = mark_without_lungs(
                replace(entry, primary=False), error, self.opened.searcher.register
            )
        except InputError as error:
            if isinstance(error, MissingImagesError) and self.get_directory(entry).has_own_result:
                self._without_images.add(entry.id)
            else:
                self.rejected[entry.id] = replace(entry, status="refused", message=one_line(error), primary=False)


def _may_cover_more(entry: Entry, best: Entry) -> bool:
    extent, best_extent = _get_extent(entry), _get_extent(best)
    extra_mm = max(extent.length_mm - best_extent.length_mm, extent.width_mm - best_extent.width_mm)
    return not best.is_complete and extent.is_axial >= best_extent.is_axial and extra_mm > _MIN_EXTRA_EXTENT_MM


def _may_be_deeper_inspiration(entry: Entry, best: Entry) -> bool:
    """Return whether `entry` is a usable series that may be of another breath-hold than `best`."""
    extent, best_extent = _get_extent(entry), _get_extent(best)
    is_thicker = extent.slice_mm > max(best_extent.slice_mm, THIN_SLICE_MM)
    if not extent.is_axial or is_thicker or _is_small(extent) > _is_small(best_extent):
        return False
    is_same_reconstruction = (entry.identity.kernel, extent.slice_mm) == (best.identity.kernel, best_extent.slice_mm)
    return is_same_reconstruction or entry.identity.acquisition != best.identity.acquisition


def _has_more_lung(entry: Entry, best: Entry) -> bool:
    if entry.is_complete != best.is_complete:
        return bool(entry.is_complete)
    return (entry.lung_litres or 0) > _MIN_LUNG_VOLUME_RATIO * (best.lung_litres or 0)


def _is_small(extent: Extent) -> bool:
    return min(extent.length_mm, extent.width_mm) < _MIN_CHEST_EXTENT_MM


def _get_extent(entry: Entry) -> Extent:
    assert entry.extent
    return entry.extent
