"""Writing a volume as compressed NIfTI."""

from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip

from data_prep.files import atomic
from data_prep.geometry import Grid


def write_nifti(values: np.ndarray, grid: Grid, path: Path, description: bytes = b"") -> None:
    image = nib.Nifti1Image(values.T, grid.ijk_to_ras)
    # ITK refuses a sheared "scanner" sform. Beside an "aligned" one it takes the qform, which cannot hold shear.
    image.set_sform(grid.ijk_to_ras, "aligned" if grid.is_sheared else "scanner")
    image.header.set_qform(grid.without_shear().ijk_to_ras, "scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description
    with atomic(path) as temporary, temporary.open("wb") as file:
        file.write(igzip.compress(image.to_bytes(), 1, mtime=0))
