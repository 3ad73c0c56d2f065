"""Label maps as NIfTI, on the input's own grid."""

from pathlib import Path

from data_prep.reading.volume_files import OUR_MASK
from data_prep.writing import write_nifti
from nodule_cad.clinical.examined import Examined


def write_masks(examined: Examined, folder: Path) -> None:
    makers = {"lungs": examined.lung_mask, "lobes": examined.lobe_mask, "candidates": examined.candidate_mask}
    if examined.result.lung_rads:
        makers["nodules"] = examined.nodule_mask
    description = OUR_MASK + (b", reviewed" if examined.result.reviewed else b"")
    for name, make in makers.items():
        if (mask := make()) is not None:
            write_nifti(mask, examined.scan.volume.grid, folder / f"{name}.nii.gz", description=description)
