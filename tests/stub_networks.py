"""Threshold-based stubs for the five networks, and small synthetic chests that they segment exactly.

Request the `stub_networks` fixture (or `module_stub_networks`), then call `nodule_cad.cli.main` or `Detector` in the
same process. The stubs replace methods of the stage classes, so they also apply to the stored configs that `correct`
and `review` rebuild. Reading, fusion, measurement, registration, rating and writing are the product's code.
Subprocesses are not stubbed. Do not use the session's `detector` or `quick` fixtures while the stubs are installed.
"""

import hashlib
import io
from collections import OrderedDict
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from threading import Lock

import numpy as np
import pytest
import torch
from scipy import ndimage
from support import slices_of, write_series

from data_prep.geometry import Grid, as_point, equivalent_diameter_mm
from data_prep.lung_codes import LEFT
from data_prep.phantom import chest_phantom, paint_ellipsoid
from data_prep.reading import discovery
from data_prep.reading.sources import Source
from data_prep.volume import Volume, normalize
from nodule_cad.clinical.registration import LungImage, Registration
from nodule_cad.detection import lung_stage
from nodule_cad.detection.candidate_stage import CandidateStage
from nodule_cad.detection.detector_stage import DetectorStage
from nodule_cad.detection.determiner_stage import DeterminerStage
from nodule_cad.detection.lobe_map import DividedLung, Lobes
from nodule_cad.detection.marks import Mark
from nodule_cad.detection.pipeline import Pipeline
from nodule_cad.detection.runtime import Loaded
from nodule_cad.engines import inferer
from nodule_cad.store import networks

# Lesion centres in LPS mm. Each has room for 20 mm without touching the pleura or another lesion.
SITES = {
    "right_upper": (-40.0, 12.0, 20.0),
    "right_lower": (-46.0, 18.0, -16.0),
    "left_upper": (40.0, 12.0, 20.0),
    "left_lower": (48.0, 20.0, -16.0),
}
SPACING_KJI_MM = (2.5, 1.75, 1.75)
LUNG_HU, GROUND_GLASS_HU, SOLID_HU, MISSED_HU = -860, -500, 20, 90

_SCALE = 0.6  # Of the product's phantom.
_MAX_VESSEL_HU, _LESION_THRESHOLD_HU, _NOISE_HU = -670, -600, 8
_POSITIVE_LOGIT, _NEGATIVE_LOGIT = 6.0, -20.0


def make_chest(lesions=(), *, missed=(), ground_glass=(), anatomy=0, seed=0, spacing_kji_mm=SPACING_KJI_MM):
    """Return a 20 x 15 x 14 cm chest. `lesions` maps a key of `SITES`, or an LPS point, to a diameter in mm.

    A diameter may be a tuple of (x, y, z) axes. Lesions whose keys are in `missed` are solid and visible, but the stub
    detector neither proposes nor confirms them; they must be at least 8 mm. `anatomy` seeds the vessels, so use one
    value for each patient. `seed` seeds the noise, so use one value for each scan.
    """
    empty = _make_empty_chest(anatomy, tuple(spacing_kji_mm))
    hu = empty.data.clone()
    for site, diameter_mm in dict(lesions).items():
        density_hu = MISSED_HU if site in missed else GROUND_GLASS_HU if site in ground_glass else SOLID_HU
        hu = hu + _rasterize_lesion(empty.grid, SITES.get(site, site), diameter_mm) * (density_hu - hu)
    hu += _NOISE_HU * torch.randn(hu.shape, generator=torch.Generator().manual_seed(seed))
    return Volume(hu.round().short(), empty.grid)


def make_visit(lesions=(), *, year, patient=0, series=1, missed=(), ground_glass=(), **tags):
    """Return one series' datasets, dated 1 March of `year`, with `get_series_uid`'s UID. `tags` override the header."""
    seed = (patient * 10_000 + year) * 100 + series
    chest = make_chest(lesions, missed=missed, ground_glass=ground_glass, anatomy=patient, seed=seed)
    study_uid, series_uid = f"1.2.{patient}.{year}", get_series_uid(year, patient, series)
    header = {
        "PatientID": f"patient-{patient}-id",
        "PatientName": f"Secret^Name{patient}",
        "StudyDate": f"{year}0301",
        "StudyInstanceUID": study_uid,
        "SeriesInstanceUID": series_uid,
        "FrameOfReferenceUID": f"{study_uid}.0",
    }
    datasets = slices_of(chest, **header | tags)
    for number, dataset in enumerate(datasets, 1):
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = f"{series_uid}.{number}"
    return datasets


def write_visit(directory, lesions=(), **options):
    """Write `make_visit(lesions, **options)` into `directory`, and return `directory`."""
    return write_series(make_visit(lesions, **options), directory)


def get_series_uid(year, patient=0, series=1):
    return f"1.2.{patient}.{year}.{series}"


@contextmanager
def install_stubs():
    """Stub the networks, and memoize the steps that depend only on file contents, until the context exits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lung_stage, "label_slices", _segment_lungs)
        patch.setattr(DetectorStage, "propose", _propose_marks)
        patch.setattr(DetectorStage, "judge", lambda _, __, search, marks: _score_marks(search, marks, "detector"))
        patch.setattr(CandidateStage, "propose", _propose_marks)
        patch.setattr(CandidateStage, "second", lambda *_: [])
        patch.setattr(
            DeterminerStage, "judge", lambda _, __, search, marks, ___: _score_marks(search, marks, "determiner")
        )
        patch.setattr(DeterminerStage, "outlines", _segment_lesions)
        patch.setattr(Pipeline, "lobes", lambda _, search: search.lungs and _segment_lobes(search.lungs))
        patch.setattr(Pipeline, "loaded", property(_wrap_networks))
        patch.setattr(inferer, "_ASSEMBLED", _ASSEMBLED_PIPELINES)
        for owner, name, memoized in _MEMOIZED_ATTRIBUTES:
            patch.setattr(owner, name, memoized)
        yield


def _rasterize_lesion(grid, center_lps_mm, diameter_mm):
    """Return each voxel's occupancy, supersampled along z to model the slice thickness."""
    occupancy, offsets = torch.zeros(grid.shape), np.linspace(-0.4, 0.4, 5) * grid.spacing_kji_mm[0]
    for offset in offsets:
        sample = torch.zeros(grid.shape)
        paint_ellipsoid(sample, grid, np.add(center_lps_mm, (0, 0, offset)), diameter_mm, 1)
        occupancy += sample / len(offsets)
    return occupancy


@cache
def _make_empty_chest(anatomy, spacing_kji_mm):
    """The product's phantom, scaled down, with its vessels held below the lesion threshold."""
    phantom = chest_phantom([], spacing_kji_mm=np.divide(spacing_kji_mm, _SCALE), seed=anatomy)
    hu = phantom.numpy().astype(np.float32)
    parenchyma = ndimage.binary_opening(np.abs(hu - LUNG_HU) < 70)
    lungs = ndimage.binary_fill_holes(ndimage.binary_closing(parenchyma, iterations=3)) & (hu > -950)
    hu[lungs] = np.minimum(hu[lungs], _MAX_VESSEL_HU)
    labels, _ = ndimage.label(hu > _LESION_THRESHOLD_HU + 5 * _NOISE_HU)
    body = ndimage.binary_dilation(labels == np.bincount(labels[labels > 0]).argmax())
    hu[~body] = np.minimum(hu[~body], _MAX_VESSEL_HU)
    origin = phantom.grid.lps_from_kji([0, 0, 0]) * _SCALE
    return Volume(torch.from_numpy(hu), Grid.axial(hu.shape, origin.round(2), np.array(spacing_kji_mm)))


def _memoize(function, get_key, cache_size=64):
    """Wrap `function` in an LRU cache with the key `get_key(*arguments)`. A key of None bypasses the cache."""
    results, lock = OrderedDict(), Lock()

    def call_memoized(*arguments, **keywords):
        if (key := get_key(*arguments, **keywords)) is None:
            return function(*arguments, **keywords)
        with lock:
            if key not in results:
                results[key] = function(*arguments, **keywords)
            results.move_to_end(key)
            if len(results) > cache_size:
                results.popitem(last=False)
            return results[key]

    return call_memoized


def _hash_volume(volume):
    return hashlib.sha1(np.ascontiguousarray(volume.numpy())).digest(), volume.grid.kji_to_lps.tobytes()


def _hash_source(source):
    """Return None unless `source` is a readable DICOM series on disk."""
    if type(source) is not Source or source.refusal or not source.files:
        return None
    try:
        return source.id, *((file.member, hashlib.sha1(file.path.read_bytes()).digest()) for file in source.files)
    except OSError:
        return None


def _hash_stream(stream):
    if not isinstance(stream, io.BufferedReader):
        return None
    digest = hashlib.file_digest(stream, "sha1").digest()
    stream.seek(0)
    return digest


def _wrap_networks(pipeline):
    return {part: Loaded(network, None) for part, network in pipeline.networks.items()}


def _segment_lungs(network, image, *_):
    """Return the logits of the right and the left lung, split at the middle column."""
    low, high = normalize(torch.tensor([-940.0, -500.0]))
    mask = ndimage.binary_opening(((image > low) & (image < high)).numpy(), iterations=2)
    lungs = torch.from_numpy(mask)
    is_right = torch.arange(image.shape[2]) < image.shape[2] / 2
    return torch.where(torch.stack([lungs & is_right, lungs & ~is_right]), 10.0, -10.0)


def _divide_lungs(lungs):
    """Divide each lung at z = 0. The right middle lobe is the anterior part below that."""
    grid, divided = lungs.field.grid, {}
    _, y, z = np.moveaxis(grid.points_lps_mm(), -1, 0).astype(np.float32)
    for side in lungs.bounds_by_side:
        middle = np.full_like(z, -100) if side == LEFT else np.minimum(-z, -y - 10)
        lower = -z if side == LEFT else np.minimum(-z, y + 10)
        divided[side] = DividedLung(grid, np.stack([z, middle, lower]), lungs.codes == side)
    return Lobes(divided, sure_from_mm=5.0, sure_from_probability=0.9)


def _label_lesions(volume):
    """Return a mark for each dense component that the lung encloses, except for those with `MISSED_HU`."""
    hu = volume.numpy()
    labels, _ = ndimage.label(hu > _LESION_THRESHOLD_HU)
    marks = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        touches_border = any(part.start == 0 or part.stop == size for part, size in zip(box, hu.shape, strict=True))
        component = labels[box] == label
        peak_hu = hu[box][component].max()
        core = component & (hu[box] > (peak_hu + LUNG_HU) / 2)
        diameter_mm = equivalent_diameter_mm(core.sum() * volume.grid.voxel_mm3)
        if not touches_border and diameter_mm >= 3 and GROUND_GLASS_HU - 20 < peak_hu < MISSED_HU - 2 * _NOISE_HU:
            center = volume.grid.crop(box).lps_from_kji(np.argwhere(core).mean(axis=0))
            marks.append(Mark(as_point(center), float(diameter_mm)))
    return sorted(marks, key=lambda mark: -mark.diameter_mm)


def _get_logit(lesion):
    """Larger lesions score higher, which makes the order of findings deterministic."""
    return _POSITIVE_LOGIT + lesion.diameter_mm / 100


def _propose_marks(stage, network, search):
    lesions = _find_lesions(search.host)
    return [replace(lesion, detector=_get_logit(lesion), candidate=_get_logit(lesion)) for lesion in lesions]


def _score_marks(search, marks, field_name):
    """Centre each mark on the detectable lesion that contains it. Other marks get `_NEGATIVE_LOGIT`."""

    def score_mark(mark):
        for lesion in _find_lesions(search.host):
            if np.linalg.norm(np.subtract(mark.center_lps_mm, lesion.center_lps_mm)) < max(lesion.diameter_mm / 2, 4):
                geometry = {"center_lps_mm": lesion.center_lps_mm, "diameter_mm": lesion.diameter_mm}
                return replace(mark, **geometry, **{field_name: _get_logit(lesion)})
        return replace(mark, **{field_name: _NEGATIVE_LOGIT})

    return list(map(score_mark, marks))


def _segment_lesions(stage, network, search, marks, candidate_map):
    """Segment at half of each lesion's contrast. This also outlines missed lesions; empty lung gives zeros."""
    occupancies = []
    for mark in marks:
        step_mm = max(1.0, mark.diameter_mm / stage.nodule_voxels)
        grid = Grid.centered(stage.side, mark.center_lps_mm, step_mm)
        hu = search.host.resample(grid).numpy()
        distance_mm = np.linalg.norm(grid.points_lps_mm() - mark.center_lps_mm, axis=-1)
        peak_hu = hu[distance_mm <= max(mark.diameter_mm / 4, 2)].max()
        occupancy = np.zeros(grid.shape, np.float32)
        if peak_hu > _LESION_THRESHOLD_HU:
            lung_mask = search.lungs.field.resample(grid, fill=0).abs().numpy() > 0.5 if search.lungs else True
            occupancy[:] = (2 * (hu - LUNG_HU) / (peak_hu - LUNG_HU) - 0.5).clip(0, 1) * lung_mask
        occupancies.append(Volume(torch.from_numpy(occupancy), grid))
    return occupancies


_find_lesions = _memoize(_label_lesions, _hash_volume)
_segment_lobes = _memoize(_divide_lungs, lambda lungs: lungs)
_ASSEMBLED_PIPELINES = {}
_MEMOIZED_ATTRIBUTES = (
    (networks.Networks, "of", _memoize(networks.Networks.of, lambda *arguments: repr(arguments))),
    (networks, "trained", _memoize(networks.trained, lambda network, **paths: (network, repr(paths)))),
    (
        lung_stage.LungStage,
        "__call__",
        _memoize(lung_stage.LungStage.__call__, lambda stage, _, volume: (stage, _hash_volume(volume))),
    ),
    (discovery, "classify", _memoize(discovery.classify, _hash_stream, cache_size=4096)),
    (Source, "read", _memoize(Source.read, _hash_source)),
    (Source, "extent", _memoize(Source.extent, _hash_source)),
    (LungImage, "of", _memoize(LungImage.of, lambda volume, lungs: (_hash_volume(volume), lungs))),
    (Registration, "between", _memoize(Registration.between, lambda *images: images)),
)
