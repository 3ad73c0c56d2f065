"""Measure the block CPM on the development split. docs/accuracy.md defines it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from development_data import Development
from variants import VARIANTS, variant

from data_prep.annotations import tables
from data_prep.annotations.tables import Sphere
from data_prep.reading.discovery import read_scan
from nodule_cad.engines.chain import Chain
from nodule_cad.scoring.composite import compute_sensitivities
from nodule_cad.scoring.froc import score_scan
from nodule_cad.scoring.statistics import RESAMPLES, counted, proportion, share_interval

LITRES_PER_SCAN = 5
BORDER_MM = 5
SIZE_GROUPS_MM = {"under 6 mm": (0, 6), "6 to under 8 mm": (6, 8), "8 mm or more": (8, np.inf)}


@dataclass(frozen=True)
class BlockScore:
    """`nodule_score` is the best probability on the block's central nodule, or -inf if no candidate hits it.

    `measurement_plane` is that of the finding on the nodule, or None if there is none.
    """

    patient_id: str
    diameter_mm: float
    lung_litres: float
    nodule_score: float
    false_positive_scores: np.ndarray
    measurement_plane: str | None


def score_blocks(chain: Chain, data: Development) -> Iterator[BlockScore]:
    columns = ("name", "split", "patient_id", "seriesuid", *tables.COORDINATES, "diameter_mm", "lung_litres")
    for row in tables.read_rows(data.tables / "blocks.csv", columns):
        if row.text("split") != "dev":
            continue
        scan = read_scan(data.images / "blocks" / "dev" / f"{row.text('name')}.nii.gz")
        grid, seriesuid = scan.volume.grid, row.text("seriesuid")
        result = chain.examine(scan, is_crop=True).result
        detections = np.reshape([[*c.center_lps_mm, c.probability] for c in result.candidates], (-1, 4))
        nodule = Sphere(row.center_lps_mm(), row.number("diameter_mm"))
        score = score_scan(detections, [nodule, *data.nodules[seriesuid]], data.excluded.get(seriesuid, []))
        indices_kji = grid.kji_from_lps(detections[score.false, :3])
        border_distances_mm = np.minimum(indices_kji, np.subtract(grid.shape, 1) - indices_kji) * grid.spacing_kji_mm
        yield BlockScore(
            patient_id=row.text("patient_id"),
            diameter_mm=nodule.diameter_mm,
            lung_litres=row.number("lung_litres"),
            nodule_score=float(score.hits[0]),
            false_positive_scores=score.false_scores[(border_distances_mm > BORDER_MM).all(axis=1)],
            measurement_plane=next(
                (f.measurement_plane for f in result.findings if f.holds(nodule.center_lps_mm)), None
            ),
        )


def count_scans(blocks: Sequence[BlockScore]) -> float:
    return sum(block.lung_litres for block in blocks) / LITRES_PER_SCAN


def compute_block_sensitivities(blocks: Sequence[BlockScore]) -> np.ndarray:
    nodule_scores = np.array([block.nodule_score for block in blocks])
    return compute_sensitivities(nodule_scores, [block.false_positive_scores for block in blocks], count_scans(blocks))


def compute_confidence_interval(blocks: Sequence[BlockScore]) -> list[float]:
    """Bootstrap over patients, since the blocks of one patient overlap."""
    blocks_by_patient = defaultdict(list)
    for block in blocks:
        blocks_by_patient[block.patient_id].append(block)
    groups, rng = list(blocks_by_patient.values()), np.random.default_rng(0)
    resampled = [
        compute_block_sensitivities([block for index in indices for block in groups[index]]).mean()
        for indices in rng.integers(len(groups), size=(RESAMPLES, len(groups)))
    ]
    cpm = compute_block_sensitivities(blocks).mean()
    return share_interval(cpm, np.array(resampled), drawn=len(groups), nodules=len(blocks))


def print_metrics(blocks: Sequence[BlockScore], threshold: float) -> None:
    sensitivities, (low, high) = compute_block_sensitivities(blocks), compute_confidence_interval(blocks)
    is_detected = np.array([block.nodule_score >= threshold for block in blocks])
    diameters_mm = np.array([block.diameter_mm for block in blocks])
    false_positive_count = sum((block.false_positive_scores >= threshold).sum() for block in blocks)
    print(f"block CPM {sensitivities.mean():.3f} ({low:.3f} to {high:.3f})")
    print("  at the seven rates: " + " ".join(f"{value:.3f}" for value in sensitivities))
    print(f"at {threshold}: {counted(proportion(is_detected))}")
    print(f"  false positives: {false_positive_count} in the lung volume of {count_scans(blocks):.1f} scans")
    for name, (min_mm, max_mm) in SIZE_GROUPS_MM.items():
        print(f"  {name}: {counted(proportion(is_detected[(diameters_mm >= min_mm) & (diameters_mm < max_mm)]))}")
    is_non_axial = np.array([block.measurement_plane != "axial" for block in blocks if block.measurement_plane])
    print(f"  measured in a non-axial plane: {counted(proportion(is_non_axial))}" if is_non_axial.size else "")


def main() -> None:
    parser = Development.parser(__doc__)
    parser.add_argument("--mode", nargs="+", choices=VARIANTS, default=["fused"])
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    for mode in args.mode:
        chain = variant(mode, args.precision, args.bundles)
        print(f"== {mode}")
        print_metrics(list(score_blocks(chain, Development(args.images, args.tables))), chain.pipeline.threshold or 0.5)


if __name__ == "__main__":
    main()
