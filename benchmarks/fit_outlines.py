"""Fit the determiner's outline calibration to the readers of the training crops, and write it beside its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from development_data import Development
from rated_nodules import SPICULATED_FROM, Rated, ellipsoids, lenient_detector, rated_crops
from scipy.optimize import minimize

from data_prep.annotations import tables
from data_prep.geometry import equivalent_diameter_mm
from nodule_cad.detection.outline_calibration import OutlineCalibration, Rule
from nodule_cad.scoring.statistics import area_under_roc
from nodule_cad.store.layout import PARTS, find_bundle

Loss = Callable[[np.ndarray, np.ndarray], np.ndarray]

TEXTURE_CUES = ("lightest", "median", "densest", "smallness", "near_haze")
FOLDS = 5
SHRINKAGE = 0.5


def robust_error(fitted: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.hypot(fitted - wanted, 2)  # As a square under 2 mm, and as a distance beyond.


def logistic_loss(logits: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, logits) - wanted * logits


def fit(found: Sequence[Rated], names: Sequence[str], wanted: np.ndarray, loss: Loss) -> Rule:
    cues = np.array([[one.cues[name] for name in names] for one in found])
    mean, spread = cues.mean(axis=0), cues.std(axis=0)

    def cost(terms: np.ndarray) -> float:
        return loss((cues - mean) / spread @ terms[1:] + terms[0], wanted).sum() + SHRINKAGE * (terms[1:] ** 2).sum()

    terms = minimize(cost, np.zeros(len(names) + 1)).x
    slopes = terms[1:] / spread
    return Rule(dict(zip(names, slopes.round(3).tolist(), strict=True)), round(float(terms[0] - slopes @ mean), 3))


def recalibrated(found: Sequence[Rated], calibration: OutlineCalibration) -> list[Rated]:
    outlines = (replace(one.nodule.outline, calibration=calibration) for one in found)
    return [replace(one, nodule=replace(one.nodule, outline=new)) for one, new in zip(found, outlines, strict=True)]


def fit_volume(found: Sequence[Rated], start: OutlineCalibration) -> OutlineCalibration:
    def error_mm(calibration: OutlineCalibration) -> float:
        ours = [equivalent_diameter_mm(one.nodule.outline.volume_mm3) for one in recalibrated(found, calibration)]
        return float(np.abs(np.subtract(ours, [one.sphere.diameter_mm for one in found])).mean())

    factors, limits_mm = (1.0, 1.04, 1.08, 1.12, 1.16), (0.15, 0.25, 0.4)
    return min((replace(start, volume_factor=f, most_added_mm=mm) for f in factors for mm in limits_mm), key=error_mm)


def fit_axis(found: Sequence[Rated], axis: int) -> Rule:
    name = ("long_axis_mm", "short_axis_mm")[axis]
    missing_mm = np.array([one.means[name] - one.nodule.outline.axes[axis].length_mm for one in found])
    return fit(found, list(found[0].cues), missing_mm, robust_error)


def fit_texture(found: Sequence[Rated]) -> Rule:
    clear = [one for one in found if one.is_subsolid is not None]
    return fit(clear, TEXTURE_CUES, np.array([one.is_subsolid for one in clear]), logistic_loss)


def is_spiculated(found: Sequence[Rated]) -> np.ndarray:
    return np.array([one.means["spiculation"] >= SPICULATED_FROM for one in found])


def fit_margin(found: Sequence[Rated]) -> Rule:
    """It learns from the whole rating, and then calls as many nodules spiculated as the readers did."""
    ratings = np.array([one.means["spiculation"] for one in found])
    rule = fit(found, list(found[0].cues), np.interp(ratings, (1, 4), (0, 1)), logistic_loss)
    limit = np.quantile([rule.value(one.cues) for one in found], 1 - is_spiculated(found).mean())
    return replace(rule, bias=round(float(rule.bias - limit), 3))


def cross_validated_auc(found: Sequence[Rated], patients: Sequence[str]) -> float:
    folds, logits = np.unique(patients, return_inverse=True)[1] % FOLDS, np.zeros(len(found))
    for fold in range(FOLDS):
        rule = fit_margin([found[index] for index in np.flatnonzero(folds != fold)])
        logits[folds == fold] = [rule.value(found[index].cues) for index in np.flatnonzero(folds == fold)]
    return area_under_roc(logits, is_spiculated(found))


def calibrate(crops: list[Rated], shapes: list[Rated], patients: dict[str, str], folder: Path) -> None:
    """`shapes` have known sizes, and keep the rules from lengthening what is smooth and sharp."""
    calibration = fit_volume(crops + shapes, crops[0].nodule.outline.calibration)
    crops, shapes = recalibrated(crops, calibration), recalibrated(shapes, calibration)
    replace(
        calibration,
        added_to_long_mm=fit_axis(crops + shapes, 0),
        added_to_short_mm=fit_axis(crops + shapes, 1),
        subsolid=fit_texture(crops),
        spiculated=fit_margin(crops + shapes),
    ).write(folder)
    auc = cross_validated_auc(crops, [patients[one.scan.id] for one in crops])
    print(f"{len(crops)} crops, {is_spiculated(crops).sum()} spiculated: AUC {auc:.3f} in {FOLDS} folds by patient")


def main() -> None:
    given = Development.parser(__doc__).parse_args()
    data, detector = Development(given.images, given.tables), lenient_detector(given.bundles)
    rows = tables.read_rows(given.tables / "crops.csv", ("name", "patient_id"))
    calibrate(
        list(rated_crops(data, "train", detector)),
        list(ellipsoids(detector, 200, seed=2)),
        {row.text("name"): row.text("patient_id") for row in rows},
        find_bundle(PARTS["determiner"], given.bundles) / "models",
    )


if __name__ == "__main__":
    main()
