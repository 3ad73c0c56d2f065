"""The composite CPM on the development split, with the plain FROC of its whole scans and the default threshold."""

import json
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from development_data import Development
from variants import VARIANTS, variant

from data_prep.reading.scan import Scan
from nodule_cad.engines.chain import Chain
from nodule_cad.scoring.detection import detection_figures
from nodule_cad.scoring.fitting import NODULES_A_SCAN
from nodule_cad.scoring.statistics import counted
from nodule_cad.scoring.trials import Trial

PROBABILITY_EDGES = (0.01, 0.1, 0.3, 0.6, 0.9, 1.0001)


def run(chain: Chain, data: Development, scans: Sequence[Scan], crops: Sequence[tuple], seed: int) -> list[Trial]:
    trials = [Trial.run(chain, s, data.nodules.get(s.id, []), data.excluded.get(s.id, [])) for s in scans]
    return trials + [Trial.run(chain, s, [nodule], [], (seed, n)) for n, (s, nodule, _) in enumerate(crops)]


def reliability(trials: Sequence[Trial]) -> list[str]:
    """Crops are weighted as in the calibration, to LUNA16's number of nodules a scan. In brackets: true/false."""
    true = np.array([mark.probability for trial in trials for mark in trial.hitting() if mark])
    false = np.array([mark.probability for trial in trials for mark in trial.false()])
    weight = NODULES_A_SCAN * sum(not t.is_crop for t in trials) / sum(len(t.nodules) for t in trials)
    lines = []
    for low, high in pairwise(PROBABILITY_EDGES):
        hits, others = (values[(values >= low) & (values < high)] for values in (true, false))
        if total := weight * len(hits) + len(others):
            stated, seen = (weight * hits.sum() + others.sum()) / total, weight * len(hits) / total
            lines.append(f"{low:g} to {high:.1f}: stated {stated:.2f}, seen {seen:.2f} ({len(hits)}/{len(others)})")
    return lines


def describe(figures: dict) -> list[str]:
    composite, froc, scans, crops = (figures[name] for name in ("composite", "froc", "scans", "crops"))

    return [
        "composite CPM {composite_cpm:.3f} ({interval[0]:.3f} to {interval[1]:.3f})".format_map(composite),
        "  at the seven rates: " + " ".join(f"{value:.3f}" for value in composite["sensitivity"]),
        "whole-scan CPM {cpm:.3f} ({cpm_interval[0]:.3f} to {cpm_interval[1]:.3f}), {nodules} nodules".format_map(froc),
        f"marks a scan {scans['marks_each']:.1f}; crops marked at any score {counted(crops['marked_at_any_score'])}",
        f"at {figures['threshold']}: {counted(scans['sensitivity']['all'])} in scans",
        f"  false positives: {scans['false_positives']} in {scans['count']} scans",
        *(f"  crops, {group}: {counted(part)}" for group, part in crops["sensitivity"].items()),
    ]


def main() -> None:
    parser = Development.parser(__doc__)
    parser.add_argument("--mode", nargs="+", choices=VARIANTS, default=["fused"])
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--seed", type=int, default=0, help="for the cuts off the crops")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    data = Development(given.images, given.tables)
    scans, crops = list(data.scans()), list(data.crops())
    for mode in given.mode:
        chain = variant(mode, given.precision, given.bundles)
        trials = run(chain, data, scans, crops, given.seed)
        figures = detection_figures(trials, chain.pipeline.threshold or 0.5)
        print(
            json.dumps(figures) if given.json else "\n".join((f"== {mode}", *describe(figures), *reliability(trials)))
        )


if __name__ == "__main__":
    main()
