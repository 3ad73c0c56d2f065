"""Every conversion between voxel indices, LPS and RAS.

Arrays are indexed ``[k, j, i]``: slice, row, column, where `i` varies fastest in the file. An index names a voxel's
centre. LPS millimetres grow towards the patient's left, back and head; RAS has the first two axes negated.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

Point = tuple[float, float, float]
Shape = tuple[int, int, int]
Box = tuple[slice, ...]

_FLIP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_REVERSE_INDEX = np.eye(4)[[2, 1, 0, 3]]


def as_point(values: ArrayLike) -> Point:
    x, y, z = np.asarray(values, dtype=float).tolist()
    return x, y, z


def as_shape(values: ArrayLike) -> Shape:
    k, j, i = np.broadcast_to(values, 3).astype(int).tolist()
    return k, j, i


def lps_from_ras(points_ras_mm: ArrayLike) -> np.ndarray:
    return np.asarray(points_ras_mm) @ _FLIP_RAS_LPS[:3, :3]


def sphere_volume_mm3(diameter_mm: float) -> float:
    return float(np.pi / 6 * diameter_mm**3)


def equivalent_diameter_mm(volume_mm3: float) -> float:
    return float((6 / np.pi * volume_mm3) ** (1 / 3))


def bounding_box(mask: np.ndarray, margin: int = 0) -> Box:
    """The slices that hold every true voxel of a mask that is not empty."""
    plane = np.asarray(mask.any(axis=0))
    filled = [np.flatnonzero(line) for line in (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0))]
    return tuple(
        slice(max(int(at[0]) - margin, 0), min(int(at[-1]) + 1 + margin, size))
        for at, size in zip(filled, mask.shape, strict=True)
    )


@dataclass(frozen=True, eq=False)
class Grid:
    """Where the voxels of an array lie in the patient. Axes may be oblique or sheared."""

    shape: Shape
    kji_to_lps: np.ndarray

    @classmethod
    def from_steps(cls, shape: ArrayLike, origin_lps_mm: ArrayLike, steps_kji_mm: ArrayLike) -> Grid:
        """From the first voxel's centre and, as rows, the LPS vectors from one slice, row and column to the next."""
        matrix = np.eye(4)
        matrix[:3, :3] = np.transpose(steps_kji_mm)
        matrix[:3, 3] = origin_lps_mm
        return cls(as_shape(shape), matrix)

    @classmethod
    def from_nifti(cls, shape_ijk: ArrayLike, ijk_to_ras: np.ndarray) -> Grid:
        return cls(as_shape(shape_ijk)[::-1], _FLIP_RAS_LPS @ ijk_to_ras @ _REVERSE_INDEX)

    @classmethod
    def from_meta(cls, shape_ijk: ArrayLike, affine: np.ndarray, space: str) -> Grid:
        """From a MONAI `MetaTensor`, whose affine leads to RAS unless its `space` says LPS."""
        return cls.from_nifti(shape_ijk, _FLIP_RAS_LPS @ affine if space.endswith("LPS") else affine)

    @classmethod
    def axial(cls, shape: ArrayLike, origin_lps_mm: ArrayLike, spacing_kji_mm: ArrayLike = 1.0) -> Grid:
        """The networks' orientation: k towards the head, j towards the back, i towards the left."""
        return cls.from_steps(shape, origin_lps_mm, np.diag(np.broadcast_to(spacing_kji_mm, 3))[:, ::-1])

    @classmethod
    def centered(cls, shape: ArrayLike, center_lps_mm: ArrayLike, spacing_kji_mm: ArrayLike = 1.0) -> Grid:
        half = (np.array(as_shape(shape)) - 1) / 2 * spacing_kji_mm
        return cls.axial(shape, np.asarray(center_lps_mm) - half[::-1], spacing_kji_mm)

    @classmethod
    def covering(cls, bounds_lps_mm: np.ndarray, spacing_kji_mm: ArrayLike = 1.0, multiple: ArrayLike = 1) -> Grid:
        """An axial grid about the centre of the two corners, with sides rounded up to a multiple."""
        count = np.floor(np.ptp(bounds_lps_mm, axis=0)[::-1] / spacing_kji_mm + 1.01)
        shape = np.ceil(count / multiple) * multiple
        lead = ((count - 1) / 2 + (shape - count) // 2) * spacing_kji_mm
        return cls.axial(shape, bounds_lps_mm.mean(axis=0).round(3) - lead[::-1], spacing_kji_mm)

    @property
    def ijk_to_ras(self) -> np.ndarray:
        return _FLIP_RAS_LPS @ self.kji_to_lps @ _REVERSE_INDEX

    @property
    def spacing_kji_mm(self) -> np.ndarray:
        return np.linalg.norm(self.kji_to_lps[:3, :3], axis=0)

    @property
    def voxel_mm3(self) -> float:
        return float(abs(np.linalg.det(self.kji_to_lps[:3, :3])))

    @property
    def is_sheared(self) -> bool:
        """Whether the axes are not at right angles, as from a tilted gantry."""
        axes = self.kji_to_lps[:3, :3] / self.spacing_kji_mm
        return bool(np.abs(axes.T @ axes - np.eye(3)).max() > 1e-4)

    def without_shear(self) -> Grid:
        """The slices stacked along their normal from the first, as ITK reads a tilted series."""
        to_slice, to_row, to_column = self.kji_to_lps[:3, :3].T
        normal = np.cross(to_column, to_row)
        normal *= np.sign(normal @ to_slice) * np.linalg.norm(to_slice) / np.linalg.norm(normal)
        return Grid.from_steps(self.shape, self.kji_to_lps[:3, 3], [normal, to_row, to_column])

    @property
    def corners_lps_mm(self) -> np.ndarray:
        """The centres of the eight corner voxels, the first voxel's first."""
        return self.lps_from_kji(list(itertools.product(*((0, size - 1) for size in self.shape))))

    @property
    def bounds_lps_mm(self) -> np.ndarray:
        """The lowest and highest corner of the box around the voxel centres."""
        corners = self.corners_lps_mm
        return np.stack([corners.min(axis=0), corners.max(axis=0)])

    def lps_from_kji(self, points_kji: ArrayLike) -> np.ndarray:
        return np.asarray(points_kji) @ self.kji_to_lps[:3, :3].T + self.kji_to_lps[:3, 3]

    def kji_from_lps(self, points_lps_mm: ArrayLike) -> np.ndarray:
        return (np.asarray(points_lps_mm) - self.kji_to_lps[:3, 3]) @ np.linalg.inv(self.kji_to_lps[:3, :3]).T

    def index_map_to(self, other: Grid) -> np.ndarray:
        """The 4x4 matrix from this grid's indices to the other's."""
        return np.linalg.solve(other.kji_to_lps, self.kji_to_lps)

    def contains(self, points_lps_mm: ArrayLike) -> np.ndarray:
        kji = self.kji_from_lps(points_lps_mm)
        return np.asarray(((kji >= -0.5) & (kji <= np.array(self.shape) - 0.5)).all(axis=-1))

    def box_around(self, bounds_lps_mm: np.ndarray) -> Box:
        """The slices, possibly empty, that hold all that lies between two LPS corners."""
        kji = self.kji_from_lps(list(itertools.product(*bounds_lps_mm.T)))
        starts = np.clip(np.floor(kji.min(axis=0)), 0, self.shape).astype(int)
        stops = np.clip(np.ceil(kji.max(axis=0)) + 1, 0, self.shape).astype(int)
        return tuple(map(slice, starts.tolist(), stops.tolist()))

    def crop(self, box: Box) -> Grid:
        ranges = [range(*part.indices(size)) for part, size in zip(box, self.shape, strict=True)]
        steps = self.kji_to_lps[:3, :3] * [part.step for part in ranges]
        return Grid.from_steps([len(part) for part in ranges], self.lps_from_kji([r.start for r in ranges]), steps.T)

    def snapped_to(self, other: Grid) -> Grid:
        """Moved by under half a voxel onto the other's voxels, along each axis where both take the same steps."""
        matrix = self.index_map_to(other)
        whole = np.rint(matrix[:3, :3])
        same = np.abs(matrix[:3, :3] - whole).max(axis=1) < 1e-4
        offsets = np.where(same, matrix[:3, 3] - np.rint(matrix[:3, 3] + 1e-3 * whole.sum(axis=1)), 0)
        moved = self.kji_to_lps.copy()
        moved[:3, 3] -= other.kji_to_lps[:3, :3] @ offsets
        return Grid(self.shape, moved)

    def points_lps_mm(self) -> np.ndarray:
        """Every voxel's centre, as an array of shape ``(*shape, 3)``."""
        return self.lps_from_kji(np.moveaxis(np.indices(self.shape), 0, -1))


def cube_bounds(center_lps_mm: ArrayLike, radius_mm: float) -> np.ndarray:
    return np.asarray(center_lps_mm) + np.array([[-radius_mm], [radius_mm]])
