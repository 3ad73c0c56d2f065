"""What was not properly seen never passes for a scan without nodules, or for a stable one."""

import gzip
from dataclasses import replace
from datetime import date

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage
from support import around_nodule, as_scan, save, save_with_itk, slices_of, write_series
from test_reading import assert_same, turned

from data_prep.geometry import Grid
from data_prep.phantom import chest_phantom
from data_prep.reading.discovery import read_scan
from data_prep.reading.volume_files import read_volume_file
from data_prep.volume import Volume
from nodule_cad import Detector, InputError
from nodule_cad.clinical import coverage

ALL = slice(None)


@pytest.fixture(scope="module")
def piece(phantom):
    return around_nodule(phantom, reach_mm=30)


@pytest.fixture(scope="module")
def healthy():
    return chest_phantom([], spacing_kji_mm=2)


@pytest.mark.parametrize("name", ["baseline.mha", "followup.mha"])
def test_a_real_scan_of_one_lung_is_incomplete(name, detector, data):
    examined = detector.examine(data / "pairs" / "elastix" / name)
    assert "No left lung" in examined.result.warnings[0] and examined.result.lung_rads not in ("1", "2")
    assert np.unique(examined.lung_mask()).tolist() == [0, 1]


@pytest.mark.parametrize(("columns", "missing"), [(slice(0, 85), "left"), (slice(80, None), "right")])
def test_one_lung_out_of_view_or_filled_is_incomplete(columns, missing, detector, healthy):
    filled = torch.where((healthy.data > -950) & (healthy.data < -100), 30, healthy.data)
    filled[..., columns] = healthy.data[..., columns]
    for volume in (healthy.crop((ALL, ALL, columns)), Volume(filled, healthy.grid)):
        result = detector.examine(as_scan(volume)).result
        assert result.lung_rads not in ("1", "2") and f"No {missing} lung" in result.warnings[0]


def test_no_mistake_of_the_lung_network_hides_what_was_not_searched(detector, healthy):
    def gaps(volume, mistake):
        lungs = detector.pipeline.search(volume).lungs
        x, _, z = torch.from_numpy(lungs.field.grid.points_lps_mm()).unbind(-1)
        wrong = Volume(mistake(lungs.field.data, x, z).float(), lungs.field.grid)
        return " ".join(coverage.gaps(volume, replace(lungs, field=wrong)))

    right_only, upper = healthy.crop((ALL, ALL, slice(0, 85))), healthy.crop((slice(50, None), ALL, ALL))
    assert not gaps(healthy, lambda field, x, z: field)
    assert "lung was found" in gaps(right_only, lambda field, x, z: torch.where(x > -70, -field.abs(), field))
    assert "lung was found" in gaps(right_only, lambda field, x, z: torch.where(x > -18, -1, field))
    assert "not in the lung mask" in gaps(healthy, lambda field, x, z: field * (z < 20))
    assert "outside the scan" in gaps(upper, lambda field, x, z: field * (z > -5))


@pytest.mark.parametrize("value", [-1024, 0])
def test_padding_does_not_hide_cut_lungs(value, detector, healthy):
    padded = healthy.data.clone()
    padded[:30] = padded[-30:] = value
    assert "outside the scan" in detector.examine(as_scan(Volume(padded, healthy.grid))).result.warnings[0]


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("suffix", [".mha", ".mhd", ".nrrd", ".nhdr"])
def test_a_file_whose_second_half_is_zeros_is_refused(suffix, compressed, piece, tmp_path):
    assert_same(save_with_itk(piece, path := tmp_path / f"a{suffix}", compression=compressed), piece)
    data = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    whole, half = data.read_bytes(), data.stat().st_size // 2
    damages = [whole[:half].ljust(len(whole), b"\0"), whole[:half]]
    for damaged in [*damages, whole[:half] + bytes(50) + whole[half + 50 :]] if compressed else damages:
        data.write_bytes(damaged)
        with pytest.raises(InputError, match="truncated or corrupt"):
            read_scan(path)


def test_gzip_in_several_parts_is_whole(piece, tmp_path):
    header, _, data = save_with_itk(piece, path := tmp_path / "a.nrrd").read_bytes().partition(b"\n\n")
    path.write_bytes(
        header.replace(b"raw", b"gzip") + b"\n\n" + gzip.compress(data[:9000]) + gzip.compress(data[9000:])
    )
    assert_same(path, piece)


def test_a_blank_slice_is_refused(piece, tmp_path):
    with pytest.raises(InputError, match="1 of its 32 slices are blank"):
        read_scan(write_series(slices_of(Volume(piece.data.index_fill(0, torch.tensor(9), 0), piece.grid)), tmp_path))


@pytest.mark.parametrize("slab", [2, 3, 10])
@pytest.mark.parametrize("project", [ndimage.minimum_filter1d, ndimage.maximum_filter1d])
def test_a_projection_is_refused_though_no_header_says_so(project, slab, lidc, tmp_path):
    part = lidc.scan.volume.crop((slice(50, 90), ALL, ALL))
    with pytest.raises(InputError, match="intensity projection"):
        read_scan(save(Volume(torch.from_numpy(project(part.numpy(), slab, axis=0)), part.grid), tmp_path / "a.nii"))


@pytest.mark.parametrize("nearest", [True, False])
@pytest.mark.parametrize("step", [0.5, 1.0, 1.25])
def test_a_scan_resampled_to_thinner_slices_is_no_projection(step, nearest, lidc, tmp_path):
    part = lidc.scan.volume.crop((slice(60, 80), slice(100, 400), slice(100, 400)))
    grid = Grid.covering(part.grid.bounds_lps_mm, (step, *part.grid.spacing_kji_mm[1:])).snapped_to(part.grid)
    finer = Volume(part.resample(grid, nearest=nearest).short(), grid)
    assert_same(save(finer, tmp_path / "a.nii"), finer)


@pytest.mark.parametrize("affine", [np.eye(4), np.diag([-1, -1, 1, 1]), np.eye(4)[[2, 1, 0, 3]]], ids=str)
def test_an_array_saved_without_its_geometry_is_refused(affine, piece, tmp_path):
    bare = Volume(piece.data, Grid.from_nifti(piece.grid.shape[::-1], affine))
    for path in (save(bare, tmp_path / "a.nii"), save_with_itk(bare, tmp_path / "a.mha")):
        with pytest.raises(InputError, match="saved without any"):
            read_scan(path)


@pytest.mark.parametrize(
    ("suffix", "before", "line", "scale"),
    [
        (".nrrd", b"encoding:", b'space units: "cm" "cm" "cm"\n', 10),
        (".nrrd", b"encoding:", b'space units: "m" "m" "m"\n', 1000),
        (".nrrd", b"encoding:", b'space units: "mm" "mm" "mm"\n', 1),
        (".mha", b"DimSize", b"DistanceUnits = cm\n", 10),
    ],
)
def test_units_of_length_are_applied(suffix, before, line, scale, piece, tmp_path):
    grid = Grid(piece.grid.shape, np.diag([*[1 / scale] * 3, 1]) @ piece.grid.kji_to_lps)
    path = save_with_itk(Volume(piece.data, grid), tmp_path / f"a{suffix}")
    path.write_bytes(path.read_bytes().replace(before, line + before, 1))
    assert_same(path, piece)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"encoding:", b'space units: "in" "in" "in"\nencoding:', "unit of length"),
        (b"left-posterior-superior", b"3D-right-handed", "where the patient's left"),
    ],
)
def test_an_nrrd_of_unknown_units_or_sides_is_refused(old, new, cause, piece, tmp_path):
    path = save_with_itk(piece, tmp_path / "a.nrrd")
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(InputError, match=cause):
        read_scan(path)


@pytest.mark.parametrize(
    "change", [np.eye(4) + 58 * np.eye(4, k=3), np.diag([1, 1, 1.2, 1]), np.diag([-1, -1, 1, 1])], ids=str
)
def test_an_sform_and_a_qform_must_agree(change, piece, tmp_path):
    image = nib.load(save(piece, tmp_path / "a.nii"))
    image.header.set_qform(change @ image.affine, 1)
    nib.save(image, tmp_path / "b.nii")
    with pytest.raises(InputError, match="mm apart"):
        read_scan(tmp_path / "b.nii")


@pytest.mark.parametrize(
    ("flips", "cause"), [((0,), "upside down"), ((0, 2), "upside down"), ((1, 2), "back to front")]
)
@pytest.mark.parametrize("which", ["phantom", "lidc"])
def test_a_chest_that_its_header_turns_over_is_refused(flips, cause, which, detector, request):
    volume = request.getfixturevalue(which)
    volume = volume.scan.volume if which == "lidc" else volume
    with pytest.raises(InputError, match=cause):
        detector.examine(as_scan(Volume(volume.data.flip(flips), volume.grid)))


def test_the_same_images_are_not_their_own_prior(detector, phantom):
    moved = Grid.axial(phantom.grid.shape, (5, 5, 5), phantom.grid.spacing_kji_mm)
    copies = (
        phantom,
        turned(Volume(phantom.data, moved), (2, 0, 1), (0,)),
        phantom.crop((slice(3, -9), slice(9, None), ALL)),
        phantom.crop((slice(None, None, 2), ALL, ALL)),
    )
    for copy in copies:
        with pytest.raises(InputError, match="the same images"):
            detector.examine(
                as_scan(phantom, study_date=date(2024, 1, 1)), prior=as_scan(copy, study_date=date(2023, 1, 1))
            )


def test_another_reconstruction_of_the_study_is_no_prior(quick, piece, tmp_path):
    softer = Volume(torch.from_numpy(ndimage.uniform_filter(piece.numpy(), 2)), piece.grid)
    now, prior = (
        write_series(slices_of(volume, StudyInstanceUID="1.2.3"), tmp_path / str(n))
        for n, volume in enumerate((piece, softer))
    )
    with pytest.raises(InputError, match="the same study"):
        quick.detect(now, prior=prior, prior_date="2023-01-01")


def test_a_threshold_cannot_turn_nodules_into_a_clean_scan(phantom_file):
    result = Detector(threshold=1).detect(phantom_file)
    assert (result.findings, result.lung_rads) == ((), "0") and "leaves out 3 of the marks" in result.warnings[0]
    assert "no nodule" not in result.lung_rads_rule and result.recommendation.startswith("Incomplete")


def test_itk_opens_the_masks_of_a_tilted_scan(quick, piece, tmp_path):
    import itk

    tilt = np.radians(15)
    steps = [[0, 0, 2], [0, 1.25 * np.cos(tilt), 1.25 * np.sin(tilt)], [1.25, 0, 0]]
    grid = Grid.from_steps(piece.grid.shape, piece.grid.lps_from_kji([-4, 0, 0]), steps)
    series = write_series(slices_of(Volume(piece.resample(grid).short(), grid)), tmp_path / "in")
    (outcome,) = quick.run(series, tmp_path / "out", outputs="masks")
    path = tmp_path / "out" / outcome.seriesuid / "nodules.nii.gz"
    mask, ct = itk.imread(str(path)), itk.imread(sorted(map(str, series.iterdir())))
    for part in ("origin", "spacing", "direction"):
        assert mask[part] == pytest.approx(ct[part], abs=1e-3)
    values, exact = read_volume_file(path)
    assert values.any() and np.array_equal(itk.array_from_image(mask), values)
    assert exact.kji_to_lps == pytest.approx(grid.kji_to_lps, abs=1e-3)
