"""Whether fine-tuning on a rejection lowers that mark and keeps the true ones, on the dev scans.

The public annotations stand in for a reader. The weights that this makes are thrown away.
"""

import csv
import math
import tempfile
from pathlib import Path

import monai.bundle
from development_data import Development

from data_prep.annotations.tables import COORDINATES, read_rows
from nodule_cad import Detector, Result
from nodule_cad.cli import main as nodule_cad
from nodule_cad.store.layout import PARTS, find_bundle
from nodule_cad.writers.tables import write_csv


def probability_at(result: Result, place: tuple[float, ...], diameter_mm: float) -> float:
    near = (one for one in result.candidates if math.dist(one.center_lps_mm, place) <= max(diameter_mm / 2, 3))
    return max((one.probability for one in near), default=0.0)


def main() -> None:
    parser = Development.parser(__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--alone", action="store_true", help="without the training crops beside the reviewed scan")
    given = parser.parse_args()
    data, work = Development(given.images, given.tables), Path(tempfile.mkdtemp())
    outcomes = Detector().run(data.scan_folders(), work / "out", outputs="tables")
    before = {outcome.seriesuid: outcome.result for outcome in outcomes if outcome.result}
    false = [
        (finding.probability, name, finding)
        for name, result in before.items()
        for finding in result.findings
        if not any(
            math.dist(finding.center_lps_mm, one.center_lps_mm) <= max(one.diameter_mm / 2, 3)
            for one in (*data.nodules.get(name, ()), *data.excluded.get(name, ()))
        )
    ]
    _, reviewed, _ = max(false, key=lambda row: row[0])
    rows = [(name, "reject", *finding.center_lps_mm) for _, name, finding in false if name == reviewed]
    write_csv(work / "review.csv", ("seriesuid", "action", "coordX", "coordY", "coordZ"), rows)
    nodule_cad(["correct", str(work / "out"), str(work / "review.csv"), "--reviewed"])
    crops = [str(data.images / "crops" / "train"), "--crops", str(work / "crops.csv"), "--partial"]
    crops += ["--annotations", str(data.tables / "luna16" / "annotations.csv")]
    crops += ["--excluded", str(data.tables / "luna16" / "annotations_excluded.csv")]
    columns = ("name", "split", "patient_id", "seriesuid", *COORDINATES, "diameter_mm", "texture")
    listed = [list(map(row.get, columns)) for row in read_rows(data.tables / "crops.csv", columns)]
    with (work / "crops.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *(row for row in listed if row[1] == "train")])
    write_csv(work / "split.csv", ("seriesuid", "split"), [(reviewed, "train")])
    own = ["--reviewed", str(work / "out"), "--split", str(work / "split.csv")]
    nodule_cad(["prepare", *([] if given.alone else crops), *own, "-o", str(work / "data")])
    config = str(find_bundle(PARTS["detector"]) / "configs" / "train.json")
    settings = {"epochs": 1, "steps_per_epoch": given.steps, "learning_rate": 1e-4}
    monai.bundle.run(config_file=config, dataset_dir=str(work / "data"), output_dir=str(work / "run"), **settings)
    nodule_cad(["adopt", str(work / "run"), "--into", str(work / "bundles")])
    again = Detector(bundles=work / "bundles").run(data.scan_folders(), work / "again", outputs="tables")
    after = {outcome.seriesuid: outcome.result for outcome in again if outcome.result}
    places = [("rejected" if name == reviewed else "false, not reviewed", name, one) for _, name, one in false]
    places += [("nodule", name, nodule) for name in before for nodule in data.nodules.get(name, ())]
    for kind, name, one in places:
        old, new = (probability_at(results[name], one.center_lps_mm, one.diameter_mm) for results in (before, after))
        print(f"{kind}, {one.diameter_mm:.1f} mm, in {name[-6:]}: from {old:.3f} to {new:.3f}")


if __name__ == "__main__":
    main()
