"""Reading and checking a scan as a MONAI transform, and getting its voxels back after further transforms."""

import os
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform

from data_prep.errors import InputError
from data_prep.geometry import Grid
from data_prep.reading.converted_series import restore_series_metadata
from data_prep.reading.discovery import read_scan
from data_prep.reading.in_memory import itk_voxels, scan_from_values
from data_prep.reading.scan import Scan, as_hounsfield
from data_prep.reading.sources import Source
from data_prep.reading.voxel_checks import check_hounsfield
from data_prep.volume import Volume

Data = Mapping[Hashable, Any]


class LoadScand(MapTransform):
    """From a path, a `MetaTensor` or an ITK image to Hounsfield units as [1, i, j, k], with a RAS affine.

    It also sets `scan`, the scan as it was read. Findings are measured on that, and masks lie on its grid.
    """

    def __call__(self, data: Data) -> dict[Hashable, Any]:
        loaded = dict(data)
        for key in self.key_iterator(loaded):
            loaded["scan"] = scan = as_scan(loaded[key])
            loaded[key] = as_meta_tensor(scan.volume, filename_or_obj=scan.id, is_crop=loaded.get("is_crop", False))
        return loaded


def as_scan(given: object) -> Scan:
    if isinstance(given, Scan):
        return given
    if isinstance(given, Source):
        return given.read()
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        return restore_series_metadata(read_scan(path), path)
    if isinstance(given, MetaTensor):
        return scan_from_values("image", *_voxels(given))
    if hasattr(given, "GetLargestPossibleRegion"):
        return scan_from_values("image", *itk_voxels(given))
    raise InputError(f"A {type(given).__name__} has no geometry. Give a path, a MetaTensor or an ITK image.")


def as_meta_tensor(volume: Volume, **meta: object) -> MetaTensor:
    """It shares the volume's memory."""
    values, affine = volume.data.permute(2, 1, 0), volume.grid.ijk_to_ras
    described = {"original_affine": affine, "spatial_shape": values.shape, **meta}
    return MetaTensor(values[None], affine=torch.from_numpy(affine), meta=described)


def as_volume(image: torch.Tensor) -> Volume:
    """One scan after `preprocessing`, on the host. It must still be in Hounsfield units."""
    if not isinstance(image, MetaTensor):
        raise InputError("The inferer takes one scan at a time, as the bundle's preprocessing gives it.")
    values, grid = _voxels(image)
    try:
        hu = values if values.dtype == np.int16 else as_hounsfield(values)
        check_hounsfield(hu)
    except InputError as error:
        raise InputError(f"after preprocessing, which must keep Hounsfield units, {error}") from error
    return Volume(torch.from_numpy(np.ascontiguousarray(hu)), grid)


def applied(transform: Callable[[Any], Any], data: Any) -> Any:
    """MONAI's `Compose` buries a transform's error under its own. This raises the transform's."""
    try:
        return transform(data)
    except RuntimeError as error:
        cause: BaseException = error
        while str(cause).startswith("applying transform") and cause.__cause__:
            cause = cause.__cause__
        raise cause from cause.__cause__


def _voxels(image: MetaTensor) -> tuple[np.ndarray, Grid]:
    """Indexed [k, j, i]. Axes of length 1 before the last three, for the channel and the batch, are dropped."""
    if image.ndim < 3 or image.shape[:-3].numel() != 1:
        raise InputError(f"it has the shape {tuple(image.shape)}. Give one volume, as [1, i, j, k] or [i, j, k].")
    affine = image.affine.reshape(4, 4).cpu().numpy()
    grid = Grid.from_meta(image.shape[-3:], affine, space=str(image.meta.get("space", "RAS")))
    values = image.as_tensor().detach().cpu()
    values = values.float() if values.dtype == torch.bfloat16 else values
    return values[(0,) * (image.ndim - 3)].numpy().T, grid
