"""Scans whose voxels are already in memory. They get the checks that a file gets."""

from typing import Any

import numpy as np
import torch

from data_prep.geometry import Grid
from data_prep.reading.scan import Scan, as_hounsfield, check_grid, check_not_placeholder, check_size
from data_prep.reading.voxel_checks import check_voxels
from data_prep.volume import Volume


def scan_from_values(scan_id: str, values: np.ndarray, grid: Grid) -> Scan:
    """From Hounsfield units of any number type, indexed [k, j, i]. They are copied."""
    check_size(values.shape)
    check_grid(grid)
    check_not_placeholder(grid)
    hu = as_hounsfield(values)
    check_voxels(hu)
    return Scan(scan_id, Volume(torch.from_numpy(hu), grid), slice_mm=float(grid.spacing_kji_mm.max()))


def itk_voxels(image: Any) -> tuple[np.ndarray, Grid]:
    import itk

    values = itk.array_view_from_image(image)
    check_size(values.shape)
    steps_ijk = (itk.array_from_matrix(image.GetDirection()) * np.array(image.GetSpacing())).T
    first = image.TransformIndexToPhysicalPoint(image.GetBufferedRegion().GetIndex())
    return np.asarray(values), Grid.from_steps(values.shape, list(first), steps_ijk[::-1])
