"""Ordering frames by their true positions, and making sure that they form one whole stack."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from data_prep.errors import InputError
from data_prep.geometry import Grid
from data_prep.reading.dicom_frames import Frame, no_geometry
from data_prep.reading.scan import check_grid, check_size, store_hounsfield

SAME_PLACE_MM = 0.02
MAX_GAP = 1.6  # Times the usual step. One missing slice makes it 2.
MAX_OVERLAP_MM = 20.0  # Of two table runs that meet.
_SECTION_STEPS = 4  # So many equal steps in a row are a section with a step of its own.
_WOVEN_SLICES = 8
_ONE_ACQUISITION = "Export one acquisition per series."


@dataclass(frozen=True, eq=False)
class Stack:
    """`frames` are in order along the slice `normal`, one at each place."""

    frames: list[Frame]
    normal: np.ndarray

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> Stack:
        """Raises `InputError` unless the frames are one complete volume."""
        steps = np.array([frame.steps_ji_mm for frame in frames])
        if len({frame.hu.shape for frame in frames}) > 1 or np.ptp(steps, axis=0).max() > 1e-3:
            raise InputError("its slices differ in size, spacing or orientation. Export one reconstruction per series.")
        normal = np.cross(steps[0, 1], steps[0, 0])
        normal /= np.linalg.norm(normal)
        ordered = cls(sorted(frames, key=lambda frame: frame.position_lps_mm @ normal), normal)
        stack = ordered._without_repeats()._without_overlaps()
        check_size((len(stack.frames), *frames[0].hu.shape))
        stack._check_one_acquisition()
        stack._check_complete()
        check_size(stack.grid.shape)
        offsets_ji_mm = stack.grid.kji_from_lps(stack.positions_lps_mm)[:, 1:] * stack.grid.spacing_kji_mm[1:]
        if np.abs(offsets_ji_mm).max() > 0.5:
            raise no_geometry("the slices do not lie along one line")
        check_grid(stack.grid)
        return stack

    @cached_property
    def positions_lps_mm(self) -> np.ndarray:
        return np.array([frame.position_lps_mm for frame in self.frames])

    @cached_property
    def heights_mm(self) -> np.ndarray:
        return self.positions_lps_mm @ self.normal

    @cached_property
    def gaps_mm(self) -> np.ndarray:
        return np.diff(self.heights_mm)

    @property
    def slice_mm(self) -> float:
        """The thickness or the step, whichever is greater, where the slices are coarsest."""
        step = max(np.median(self.gaps_mm), self._section_steps_mm.max())
        return max(float(step), *(frame.thickness_mm for frame in self.frames))

    @cached_property
    def grid(self) -> Grid:
        """Evenly spaced. Of sections with different steps, the finest keeps its slices as they are."""
        heights, sections = self.heights_mm, self._section_steps_mm
        first, step, count = heights[0], np.ptp(heights) / (len(heights) - 1), len(heights)
        finest = sections[sections > 0].min(initial=np.inf)
        if sections.max() > 1.1 * finest:
            is_fine = (sections > 0) & (sections < 1.1 * finest)
            step, anchor = self.gaps_mm[is_fine].mean(), heights[is_fine.argmax()]
            first = anchor - step * np.floor((anchor - heights[0]) / step + 0.01)
            count = int((heights[-1] - first) / step + 0.01) + 1
        along = (self.positions_lps_mm[-1] - self.positions_lps_mm[0]) / np.ptp(heights)
        origin = self.positions_lps_mm[0] + (first - heights[0]) * along
        return Grid.from_steps((count, *self.frames[0].hu.shape), origin, [step * along, *self.frames[0].steps_ji_mm])

    def hounsfield(self) -> np.ndarray:
        """The values on `grid`, interpolated between the true positions where those are uneven."""
        wanted = self.grid.lps_from_kji(np.arange(self.grid.shape[0])[:, None] * [1, 0, 0]) @ self.normal
        stack = np.empty(self.grid.shape, np.int16)
        places = np.interp(wanted, self.heights_mm, np.arange(len(self.frames)))
        for out, height, place in zip(stack, wanted, places, strict=True):
            if abs(height - self.heights_mm[round(place)]) <= SAME_PLACE_MM:
                out[:] = self.frames[round(place)].hu
            else:
                below, above, share = self.frames[int(place)], self.frames[int(np.ceil(place))], place % 1
                store_hounsfield(below.hu * (1 - share) + above.hu * share, out)
        return stack

    def _without_repeats(self) -> Stack:
        kept: list[int] = []
        for index, (frame, height) in enumerate(zip(self.frames, self.heights_mm, strict=True)):
            here = (self.frames[other] for other in kept[-4:] if height - self.heights_mm[other] <= SAME_PLACE_MM)
            if not any(np.array_equal(frame.hu, other.hu) for other in here):
                kept.append(index)
        return Stack([self.frames[index] for index in kept], self.normal)

    def _without_overlaps(self) -> Stack:
        """Where two table runs meet, the lower one's slices are used up to its end."""
        if self._is_one_even_run():
            return self
        runs: dict[int | None, list[int]] = defaultdict(list)
        for index, frame in enumerate(self.frames):
            runs[frame.acquisition].append(index)
        kept, *later = sorted(runs.values())
        for run in later:
            heights, end = self.heights_mm[run], self.heights_mm[kept[-1]]
            margin = np.median(np.diff(heights)) / 2 if len(run) > 1 else SAME_PLACE_MM
            beyond = [index for index, height in zip(run, heights, strict=True) if height > end + margin]
            shared = len(run) - len(beyond)
            if end - heights[0] > MAX_OVERLAP_MM or 2 * shared >= min(len(run), len(kept)):
                raise InputError(f"it holds several acquisitions of the same part of the body. {_ONE_ACQUISITION}")
            kept = kept + beyond
        return Stack([self.frames[index] for index in kept], self.normal)

    def _is_one_even_run(self) -> bool:
        """Whether the slices are evenly spaced, and their acquisition numbers change only in blocks."""
        change_count = sum(lower.acquisition != upper.acquisition for lower, upper in pairwise(self.frames))
        if 4 * change_count >= len(self.gaps_mm):
            return False
        return bool(np.ptp(self.gaps_mm) < 0.1 * np.median(self.gaps_mm))

    def _check_one_acquisition(self) -> None:
        """For acquisitions that the header does not number."""
        if self.gaps_mm.min() <= SAME_PLACE_MM:
            z_mm = self.positions_lps_mm[self.gaps_mm.argmin(), 2]
            raise InputError(
                f"it has different slices at one position (z = {z_mm:.1f} mm), as when phases or reconstructions "
                f"share a series. {_ONE_ACQUISITION}"
            )
        # In two runs that are woven together, it is every second slice whose number follows on.
        woven = np.abs(self._instances[2:] - self._instances[:-2]) == 1
        if len(woven) >= _WOVEN_SLICES and sliding_window_view(woven, _WOVEN_SLICES).all(axis=1).any():
            raise InputError(f"its slices alternate between two acquisitions. {_ONE_ACQUISITION}")

    def _check_complete(self) -> None:
        """A wide step is no gap if it lies in or next to a section with that step, and the header bears it out."""
        usual = np.quantile(self.gaps_mm, 0.1, method="higher")
        allowed = sliding_window_view(np.pad(self._section_steps_mm, 1), 3).max(axis=1)
        thickness = np.array([frame.thickness_mm for frame in self.frames])
        thicker = np.maximum(thickness[1:], thickness[:-1]) > 1.1 * thickness.min()
        follows_on = np.abs(np.diff(self._instances)) == 1
        explained = (self.gaps_mm <= 1.1 * allowed) & (follows_on | thicker)
        missing = np.flatnonzero((self.gaps_mm > MAX_GAP * usual) & ~explained)
        if len(missing):
            at = missing[self.gaps_mm[missing].argmax()]
            raise InputError(
                f"slices are missing: there is a gap of {self.gaps_mm[at]:.2f} mm after z = "
                f"{self.positions_lps_mm[at, 2]:.1f} mm, where the step is {usual:.2f} mm. "
                "Copy or export the whole series again."
            )

    @cached_property
    def _instances(self) -> np.ndarray:
        """NaN where there is none."""
        return np.array([frame.instance for frame in self.frames], dtype=float)

    @cached_property
    def _section_steps_mm(self) -> np.ndarray:
        """For each gap, its width if it is one of several equal ones in a row, else 0."""
        steps = np.zeros_like(self.gaps_mm)
        for start in range(len(steps) - _SECTION_STEPS + 1):
            window = self.gaps_mm[start : start + _SECTION_STEPS]
            if np.ptp(window) <= 0.02 * window.max():
                steps[start : start + _SECTION_STEPS] = window
        return steps
