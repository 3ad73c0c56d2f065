"""A made-up chest with nodules at known places, for the demo and the tests. It says nothing about accuracy."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from data_prep.annotations.tables import Sphere
from data_prep.errors import InputError
from data_prep.geometry import Grid, Point, cube_bounds
from data_prep.lung_codes import LOBES
from data_prep.ownership import refuse_in_the_way
from data_prep.reading.volume_files import read_volume_file
from data_prep.volume import Volume
from data_prep.writing import write_nifti

NODULES = (
    Sphere((-82.0, 22.0, 28.0), 14.0, 5.0),
    Sphere((76.0, 38.0, -24.0), 9.0, 5.0),
    Sphere((-62.0, -32.0, -12.0), 6.5, 5.0),
)
_AIR, _LUNG, _GROUND_GLASS, _FAT, _TISSUE, _BONE = -1000, -860, -550, -90, 40, 600
_BOUNDS = np.array([[-165.0, -125.0, -115.0], [165.0, 125.0, 115.0]])


def chest_phantom(
    nodules: Sequence[Sphere] = NODULES, *, spacing_kji_mm: ArrayLike = (1.5, 1.0, 1.0), seed: int = 0
) -> Volume:
    """Hounsfield units on an axial grid. A nodule with a texture of 3 or less is ground glass."""
    rng, grid = np.random.default_rng(seed), Grid.covering(_BOUNDS, spacing_kji_mm)
    x, y, z = _coordinates(grid)
    hu = torch.full(grid.shape, float(_AIR))
    _fill(hu, (1 - torch.hypot(x / 158, y / 116)) * 116, _FAT)
    _fill(hu, (1 - torch.hypot(x / 144, y / 104)) * 104, _TISSUE)
    cage = (torch.hypot(x / 132, y / 93) - 1) * 100
    _fill(hu, 4.5 - torch.hypot(cage * 1.3, (z - 0.3 * y) % 24 - 12), _BONE)
    _fill(hu, 17 - torch.hypot(x, y - 62), 280)
    heart = (torch.sqrt(((x - 14) / 58) ** 2 + ((y + 28) / 48) ** 2 + ((z + 38) / 52) ** 2) - 1) * 50
    for side in (-1, 1):
        dome = (
            1 - torch.sqrt(((x - side * 46) / 78) ** 2 + ((y - 2) / 82) ** 2 + ((z + 40).clamp(min=0) / 142) ** 2)
        ) * 78
        diaphragm = z + 68 + ((x - side * 60) ** 2 + (y + 10) ** 2) / 230
        depth = dome.minimum(side * x - 22).minimum(heart).minimum(diaphragm).minimum(-cage - 5)
        _fill(hu, depth, _LUNG)
        for direction in rng.normal((side * 1.2, 0.3, 0), size=(9, 3)):
            _branch(hu, grid, np.array([side * 18.0, 8.0, 8.0]), direction, 2.6, rng)
    _fill(hu, (8 - torch.hypot(x, y - 4)).minimum(z - 25), _AIR)
    for nodule in nodules:
        paint_ellipsoid(
            hu, grid, nodule.center_lps_mm, nodule.diameter_mm, _TISSUE if (nodule.texture or 5) > 3 else _GROUND_GLASS
        )
    hu += 15 * torch.randn(grid.shape, generator=torch.Generator().manual_seed(seed))
    return Volume(hu.round_().clamp_(min=-1024).short(), grid)


def made_up_lobes(chest: Volume) -> Volume:
    """The phantom has no fissures, so planes divide its lungs into the five lobes."""
    x, y, z = _coordinates(chest.grid)
    is_lung = ((chest.data - _LUNG).abs() < 90) & (torch.hypot(x / 144, y / 104) < 1)
    right = torch.where(z < y - 5, LOBES["RLL"], torch.where(z < 0, LOBES["RML"], LOBES["RUL"]))
    left = torch.where(z < y - 5, LOBES["LLL"], LOBES["LUL"])
    return Volume((torch.where(x < 0, right, left) * is_lung).byte(), chest.grid)


def save_phantom(path: Path) -> None:
    """A file that is already there is left as it is, and refused unless it is the phantom."""
    chest = chest_phantom()
    if path.exists():
        with suppress(InputError):
            values, grid = read_volume_file(path)
            if grid.shape == chest.grid.shape and np.abs(values - chest.numpy()).max() <= 1:
                return
        refuse_in_the_way([path])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_nifti(chest.numpy(), chest.grid, path)


def paint_ellipsoid(
    hu: torch.Tensor, grid: Grid, center_lps_mm: ArrayLike, axes_mm: ArrayLike, value_hu: float
) -> None:
    """`axes_mm` are its widths along x, y and z. The grid is axial."""
    radii = np.broadcast_to(axes_mm, 3) / 2
    box = grid.box_around(cube_bounds(center_lps_mm, radii.max() + 2))
    points = grid.crop(box).points_lps_mm() - center_lps_mm
    level = np.linalg.norm(points / radii, axis=-1) + 1e-6
    depth = (1 - level) * level / (np.linalg.norm(points / radii**2, axis=-1) + 1e-7)
    _fill(hu[box], torch.from_numpy(depth).float(), value_hu)


def breathed(volume: Volume, swell: Sequence[tuple[Point, float, float]] = ()) -> Volume:
    """A made-up second scan: smoothly warped by up to 8 mm, and in another frame of reference.

    Each `swell` is a centre, a radius and a factor by which all within that radius is scaled.
    """
    grid = volume.grid
    to_kji = torch.from_numpy(np.linalg.inv(grid.kji_to_lps)).float()
    source, planes = volume.data.float()[None, None], []
    for k in range(grid.shape[0]):
        points = torch.from_numpy(grid.crop((slice(k, k + 1), slice(None), slice(None))).points_lps_mm()).float()
        points += torch.sin(points[..., [2, 0, 1]] / 70) * torch.tensor([3.0, 4.0, 6.0])
        for center, radius, factor in swell:
            offset = points - torch.tensor(center)
            points -= offset * (1 - 1 / factor) * (2 - offset.norm(dim=-1, keepdim=True) / radius).clamp(0, 1)
        unit = (points @ to_kji[:3, :3].T + to_kji[:3, 3]) / (torch.tensor(grid.shape) - 1) * 2 - 1
        planes.append(F.grid_sample(source, unit.flip(-1)[None], padding_mode="border", align_corners=True)[0, 0, 0])
    moved = Grid.from_steps(grid.shape, np.add(grid.lps_from_kji([0, 0, 0]), (30, -45, 400)), grid.kji_to_lps[:3, :3].T)
    return Volume(torch.stack(planes).short(), moved)


def _coordinates(grid: Grid) -> tuple[torch.Tensor, ...]:
    lines = (
        torch.linspace(low, high, count)
        for (low, high), count in zip(grid.bounds_lps_mm.T, grid.shape[::-1], strict=True)
    )
    return tuple(line.view(-1, *[1] * axis) for axis, line in enumerate(lines))


def _fill(hu: torch.Tensor, depth_mm: torch.Tensor, value_hu: float) -> None:
    hu.lerp_(hu.new_tensor(value_hu), (depth_mm / 1.3 + 0.5).clamp_(0, 1))


def _branch(
    hu: torch.Tensor, grid: Grid, start: np.ndarray, direction: np.ndarray, radius: float, rng: np.random.Generator
) -> None:
    """A tapering vessel and its two daughters."""
    direction = direction / np.linalg.norm(direction)
    length, tip = 14 + 6 * radius, 0.66 * radius
    path = start + np.linspace(0, length, 8)[:, None] * direction
    box = grid.box_around(np.stack([path.min(axis=0) - 4, path.max(axis=0) + 4]))
    if radius < 0.4 or not grid.contains(path[-1]) or np.hypot(path[-1, 0] / 135, path[-1, 1] / 95) > 1:
        return
    offsets = torch.stack(torch.broadcast_tensors(*_coordinates(grid.crop(box))), dim=-1) - hu.new_tensor(start)
    along = (offsets @ hu.new_tensor(direction)).clamp_(0, length)
    distance = (offsets - along[..., None] * hu.new_tensor(direction)).norm(dim=-1)
    vessel = _LUNG + (_TISSUE - _LUNG) * ((radius + (tip - radius) * along / length - distance) / 1.3 + 0.5).clamp(
        0, 1
    ) * min(1, radius)
    hu[box] = torch.where(vessel > _LUNG, hu[box].maximum(vessel), hu[box])
    for _ in range(2):
        _branch(hu, grid, path[-1], direction + rng.normal(0, 0.4, 3), tip, rng)
