"""Masses and lung Dice, against the outlines and boxes that come with the test-only scans."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pydicom
from development_data import Development
from scipy import ndimage
from skimage.draw import polygon
from skimage.morphology import convex_hull_image

from data_prep.geometry import Grid, equivalent_diameter_mm
from data_prep.reading.discovery import discover, read_scan
from nodule_cad import Detector
from nodule_cad.clinical.examined import Examined
from nodule_cad.scoring.statistics import confusion, rates


def structures(folder: Path, grid: Grid) -> dict[str, np.ndarray]:
    """Each region of the folder's RTSTRUCT. Contours are united, since some are drawn twice."""
    files = (pydicom.dcmread(path, stop_before_pixels=True) for path in sorted(folder.rglob("*.dcm")))
    found = next(dataset for dataset in files if dataset.Modality == "RTSTRUCT")
    names, masks = {roi.ROINumber: roi.ROIName for roi in found.StructureSetROISequence}, {}
    for roi in found.ROIContourSequence:
        mask = masks[names[roi.ReferencedROINumber]] = np.zeros(grid.shape, bool)
        for contour in roi.get("ContourSequence", ()):
            k, j, i = grid.kji_from_lps(np.reshape(contour.ContourData, (-1, 3))).T
            mask[round(k[0])][polygon(j, i, grid.shape[1:])] = True
    return masks


def boxes(folder: Path, examined: Examined) -> np.ndarray:
    """The boxes that are drawn on this series' slices, in files named by SOPInstanceUID."""
    files, mask = {path.stem: path for path in folder.rglob("*.xml")}, np.zeros(examined.scan.volume.grid.shape, bool)
    for plane, header in zip(mask, examined.scan.dicom.headers, strict=True):
        for box in (
            ElementTree.parse(files[header.SOPInstanceUID]).iter("bndbox") if header.SOPInstanceUID in files else ()
        ):
            left, top, right, bottom = (int(box.findtext(name)) for name in ("xmin", "ymin", "xmax", "ymax"))
            plane[top : bottom + 1, left : right + 1] = True
    return mask


def report_mass(name: str, examined: Examined, tumour: np.ndarray) -> None:
    grid, result = examined.scan.volume.grid, examined.result

    def inside(marks: tuple) -> list[str]:
        chosen = (mark for mark in marks if tumour[tuple(np.rint(grid.kji_from_lps(mark.center_lps_mm)).astype(int))])
        return [f"{mark.diameter_mm:.0f} mm at {mark.probability:.2f}" for mark in chosen]

    size = equivalent_diameter_mm(tumour.sum() * grid.voxel_mm3)
    print(f"{name} ({size:.0f} mm): findings inside {inside(result.findings)} of {len(result.findings)}", end="")
    print(f"; best marks inside {inside(result.candidates)[:3]}")


def dice(ours: np.ndarray, theirs: np.ndarray) -> float:
    return rates(confusion(ours, theirs))["dice"]


def outside_the_body_ml(examined: Examined) -> float:
    """The body is the convex hull of each slice's tissue."""
    hu, outside = examined.scan.volume.numpy(), 0
    for plane, lung in zip(hu, examined.lung_mask() > 0, strict=True):
        hull = (
            convex_hull_image(tissue)
            if (tissue := ndimage.binary_opening(plane > -300, iterations=3)).any()
            else tissue
        )
        outside += np.count_nonzero(lung & ~hull)
    return outside * examined.scan.volume.grid.voxel_mm3 / 1000


def main() -> None:
    given = Development.parser(__doc__).parse_args()
    data = Development(given.images, given.tables)
    detector, other = Detector(bundles=given.bundles), given.images / "other"
    for folder in sorted(other.glob("LUNG1-*")):
        examined = detector.examine(read_scan(folder))
        regions = structures(folder, examined.scan.volume.grid)
        report_mass(folder.name, examined, regions["GTV-1"])
        tumour, lungs = (
            np.any([m for name, m in regions.items() if word in name.lower()], axis=0) for word in ("gtv", "lung")
        )
        if np.ndim(lungs):
            print(f"  lung Dice without the tumour {dice((examined.lung_mask() > 0) & ~tumour, lungs & ~tumour):.3f}")
    for source in discover(other / "thick-slices").sources:
        examined = detector.examine(source.read())
        if (tumour := boxes(other / "thick-slices-boxes", examined)).any():
            report_mass(f"{examined.scan.patient_id}, {examined.scan.slice_mm:g} mm slices", examined, tumour)
    scan = read_scan(given.images / "scans" / "LIDC-IDRI-0009")
    print(f"LIDC-IDRI-0009: lung Dice {dice(detector.examine(scan).lung_mask() > 0, data.lobes(scan) > 0):.4f}")
    for path in (other / "jpeg-lossless", *sorted((given.images / "pairs" / "elastix").glob("*.mha"))):
        print(f"{path.name}: {outside_the_body_ml(detector.examine(read_scan(path))):.1f} ml of lung outside the body")


if __name__ == "__main__":
    main()
