"""Outlines, sizes, texture and spiculation on the development crops, against LIDC's radiologists."""

import numpy as np
from development_data import Development
from rated_nodules import SPICULATED_FROM, Rated, ellipsoids, lenient_detector, rated_crops

from data_prep.annotations.label_volumes import read_labels, share_of_readers
from data_prep.geometry import sphere_volume_mm3
from nodule_cad.scoring.statistics import RESAMPLES, area_under_roc, counted, interval, proportion
from nodule_cad.store.results import mean_size_mm

BANDS_MM = (6, 8, 15)


def dice(data: Development, one: Rated) -> float:
    """Against the consensus, which is where half of the readers or more agree."""
    grid, ours = one.scan.volume.grid, np.zeros(one.scan.volume.grid.shape, bool)
    drawn = read_labels(data.images / "outlines" / f"{one.scan.id}_readers.mha", grid)
    theirs = share_of_readers(drawn).resample(grid, nearest=True, fill=0).numpy() >= 0.5
    ours[one.nodule.box] = one.nodule.mask
    return 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())


def resampled(statistic, *columns: np.ndarray) -> str:
    draws = np.random.default_rng(0).integers(len(columns[0]), size=(RESAMPLES, len(columns[0])))
    low, high = interval(np.array([statistic(*(column[draw] for column in columns)) for draw in draws]))
    return f"{statistic(*columns):.3f} ({low:.3f} to {high:.3f})"


def errors(name: str, values: np.ndarray) -> None:
    print(f"{name}, mm: mean absolute error {resampled(np.mean, np.abs(values))}, bias {resampled(np.mean, values)}")


def agreement(name: str, ours: np.ndarray, theirs: np.ndarray) -> None:
    print(f"{name}: with {counted(proportion(ours[theirs]))}, without {counted(proportion(~ours[~theirs]))}")


def report(data: Development, found: list[Rated]) -> None:
    findings = [one.nodule.finding for one in found]
    print(f"{len(found)} crops: Dice {resampled(np.mean, np.array([dice(data, one) for one in found]))}")
    errors("diameter", np.array([one.nodule.finding.diameter_mm - one.sphere.diameter_mm for one in found]))
    ours = np.array([finding.plane_sizes_mm["axial"] for finding in findings])  # The readers measured axially.
    theirs = np.array([mean_size_mm(one.means["long_axis_mm"], one.means["short_axis_mm"]) for one in found])
    errors("mean of the axes", ours - theirs)
    bands = np.digitize(ours, BANDS_MM) - np.digitize(theirs, BANDS_MM)
    print(f"same band {counted(proportion(bands == 0))}; lower {(bands < 0).sum()}, higher {(bands > 0).sum()}")
    is_non_axial = np.array([finding.measurement_plane != "axial" for finding in findings])
    is_raised = np.digitize([finding.size_mm for finding in findings], BANDS_MM) > np.digitize(ours, BANDS_MM)
    print(f"non-axial plane {counted(proportion(is_non_axial))}, which raises the band of {is_raised.sum()}")
    clear = [(one.nodule.finding.texture != "solid", one.is_subsolid) for one in found if one.is_subsolid is not None]
    agreement("subsolid", *np.transpose(clear))
    if rule := found[0].nodule.outline.calibration.spiculated:
        spiculated = np.array([one.means["spiculation"] >= SPICULATED_FROM for one in found])
        agreement("spiculated", np.array([finding.spiculated for finding in findings]), spiculated)
        for name, scores in (("the rule", np.array([rule.value(one.cues) for one in found])), ("size alone", ours)):
            print(f"  AUC of {name} {resampled(area_under_roc, scores, spiculated)}")


def report_ellipsoids(found: list[Rated]) -> None:
    size_errors_mm = [
        abs(e.nodule.finding.plane_sizes_mm["axial"] - mean_size_mm(e.means["long_axis_mm"], e.means["short_axis_mm"]))
        for e in found
    ]
    volumes = [abs(e.nodule.finding.volume_mm3 / sphere_volume_mm3(e.sphere.diameter_mm) - 1) for e in found]
    for name, values, limit in (("axial size", np.array(size_errors_mm), 0.5), ("volume", np.array(volumes), 0.1)):
        print(f"ellipsoids, {name} within {limit}: {counted(proportion(values <= limit))}; worst {values.max():.2f}")


def main() -> None:
    given = Development.parser(__doc__).parse_args()
    data, detector = Development(given.images, given.tables), lenient_detector(given.bundles)
    report(data, list(rated_crops(data, "dev", detector)))
    report_ellipsoids(list(ellipsoids(detector, 60, seed=1)))


if __name__ == "__main__":
    main()
