"""No label is dropped without a word, and no figure claims more than its data holds."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import BUNDLES, HEADER, LIDC_NODULES, assert_at, listed, read_json, run_bundle, save, table

from data_prep.annotations.tables import Sphere, read_spheres
from data_prep.phantom import NODULES, paint_ellipsoid
from data_prep.training_set.cases import load_cases
from data_prep.volume import Volume
from nodule_cad import InputError
from nodule_cad.cli import main
from nodule_cad.detection.marks import Mark
from nodule_cad.scoring.fitting import refit_is_better
from nodule_cad.scoring.trials import Trial
from nodule_cad.store.layout import CALIBRATION, PIPELINE

ROWS = ("a,1,2,3,6,", "b,1,2,3,7,", "c,1,2,3,8,")


@pytest.mark.parametrize("notes", [('"see prior', "", ""), ('"', '"', ""), ("", '"big', 'quite" so')], ids=str)
def test_a_stray_quote_never_swallows_rows(notes, tmp_path):
    table(path := tmp_path / "a.csv", f"{HEADER},notes", *map("".join, zip(ROWS, notes, strict=True)))
    with pytest.raises(InputError, match=f'line {2 if notes[0] else 3}: a " opens a cell'):
        read_spheres([path])


@pytest.mark.parametrize("note", ['5" from the apex', '"two lines,\nas Excel saves them"', '"quoted" word'])
def test_a_quote_that_swallows_nothing_is_only_text(note, tmp_path):
    table(path := tmp_path / "a.csv", '"A title', f"{HEADER},notes", ROWS[0] + note, *ROWS[1:])
    assert list(read_spheres([path])) == ["a", "b", "c"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_tables_in_excels_encodings(encoding, tmp_path):
    (tmp_path / "a.csv").write_text(f"{HEADER}\r\nMüller,1,2,3,6\r\n".replace(",", "\t"), encoding=encoding, newline="")
    assert read_spheres([tmp_path / "a.csv"]) == {"Müller": [Sphere((1, 2, 3), 6)]}


def froc(folder, capsys, scans, marks, nodules):
    table(folder / "scans.csv", "seriesuid,status", *scans)
    given = table(folder / "marks.csv", "seriesuid,coordX,coordY,coordZ,probability", *marks)
    status = main(["froc", given, "--annotations", table(folder / "a.csv", HEADER, *nodules), "--json"])
    printed = capsys.readouterr()
    return status or json.loads(printed.out), printed.err


@pytest.mark.parametrize(
    ("scan", "annotated"),
    [("Scan_B", "scan_b"), ("b-0a1b2c3d", "b"), ("b", "b.nii.gz"), ("b", "images/B.mha"), ("_b", "=b"), ("07", "7.0")],
)
def test_froc_counts_a_nodule_however_its_id_is_spelt(scan, annotated, tmp_path, capsys):
    figures, _ = froc(tmp_path, capsys, ["a,ok", f"{scan},ok"], ["a,0,0,0,0.9"], ["a,0,0,0,9", f"{annotated},0,0,0,9"])
    assert (figures["cpm"], figures["false_negatives"]) == (0.5, 1)


def test_froc_refuses_an_id_that_two_scans_share_and_names_one_that_none_has(tmp_path, capsys):
    scans, marks = ["a,ok", "b-0a1b2c3d,ok", "b-11112222,ok"], ["a,0,0,0,0.9"]
    assert "could be b-0a1b2c3d or b-11112222" in froc(tmp_path, capsys, scans, marks, ["b,0,0,0,9"])[1]
    assert "were left out: z." in froc(tmp_path, capsys, scans, marks, ["a,0,0,0,9", "z,0,0,0,9"])[1]


def test_scans_that_were_not_searched_never_raise_the_score(tmp_path, capsys):
    marks, nodules = ["a,0,0,0,0.5", "a,50,0,0,0.9"], ["a,0,0,0,9"]
    alone, _ = froc(tmp_path, capsys, ["a,ok"], marks, nodules)
    others = ["a,ok", "a,skipped", "b,refused", "c,failed", "d,refused", "e,skipped", ",skipped"]
    diluted, notes = froc(tmp_path, capsys, others, marks, nodules)
    assert (diluted["cpm"], diluted["scans"], diluted["scans_not_searched"]) == (alone["cpm"], 1, 3)
    assert "Not searched: b, c, d." in notes
    missed, _ = froc(tmp_path, capsys, others, marks, [*nodules, "b,0,0,0,9", "e,0,0,0,9"])
    assert (missed["cpm"], missed["false_negatives"]) == (pytest.approx(alone["cpm"] / 3), 2)


@pytest.fixture
def scans(phantom_file, tmp_path):
    (tmp_path / "scans").mkdir()
    for name in ("a", "b"):
        shutil.copy(phantom_file, tmp_path / "scans" / f"{name}.nii")
    return tmp_path / "scans"


def prepare(*arguments, output):
    return main(["prepare", *map(str, arguments), "-o", str(output), "--workers", "1"])


def mask_of(phantom, nodules):
    mask = torch.zeros(phantom.grid.shape)
    for nodule in nodules:
        paint_ellipsoid(mask, phantom.grid, nodule.center_lps_mm, nodule.diameter_mm, 1)
    return Volume(mask.round().byte(), phantom.grid)


def test_labels_that_reach_no_scan_are_refused(scans, phantom, tmp_path, capsys):
    def refusal(*arguments):
        assert prepare(scans, *arguments, output=tmp_path / "out") == 1
        return capsys.readouterr().err

    ours, strangers = table(tmp_path / "a.csv", HEADER, *listed("a")), table(tmp_path / "z.csv", HEADER, *listed("z"))
    assert "No id in" in refusal("--annotations", strangers, "--partial")
    assert "No id in" in refusal("--annotations", ours, "--annotations", strangers, "--partial")
    assert "name none of the scans" in refusal("--annotations", table(tmp_path / "empty.csv", HEADER))
    table(scans / "annotations.csv", HEADER, *listed("b"))
    assert "has nodules for b" in refusal("--annotations", ours)
    (scans / "annotations.csv").unlink()
    save(mask_of(phantom, NODULES), scans / "a_Mask.nii.gz")
    assert "No annotations were found for b" in refusal()
    save(mask_of(phantom, NODULES), scans / "c_mask.nii.gz")
    assert "not the mask of exactly one scan" in refusal("--annotations", ours)


def test_a_table_and_a_mask_add_up(scans, phantom, tmp_path):
    save(mask_of(phantom, NODULES[:2]), scans / "a_mask.nii.gz")
    (scans / "b.nii").unlink()
    annotations = table(tmp_path / "a.csv", HEADER, *listed("A")[1:])
    assert prepare(scans, "--annotations", annotations, output=tmp_path / "out") == 0
    (case,) = load_cases(tmp_path / "out")
    assert case.outlined == (True, False, True)
    assert_at([nodule.center_lps_mm for nodule in case.nodules], [nodule.center_lps_mm for nodule in NODULES], 1)


def test_lidcs_xml_counts_beside_a_table(lidc_folder, phantom_file, tmp_path):
    annotations = table(tmp_path / "a.csv", HEADER, *listed("chest"))
    assert prepare(lidc_folder, phantom_file, "--annotations", annotations, output=tmp_path / "out") == 0
    cases = load_cases(tmp_path / "out")
    assert [len(case.nodules) for case in cases] == [3, 3]
    assert_at([n.center_lps_mm for case in cases for n in case.nodules], [place for place, _ in LIDC_NODULES], 1)


def test_one_scan_of_spheres_gives_no_certainty_no_dice_and_no_new_calibration(scans, tmp_path, capsys):
    annotations = table(tmp_path / "a.csv", HEADER, *listed("a"), *listed("b"))
    assert prepare(scans, "--annotations", annotations, output=tmp_path / "data") == 0
    run_bundle(PIPELINE, "evaluate.json", dataset_dir=tmp_path / "data", output_dir=tmp_path / "figures")
    figures = read_json(tmp_path / "figures" / "metrics.json")
    assert (figures["froc"]["cpm"], figures["froc"]["cpm_interval"]) == (1, pytest.approx([0.4385, 1], abs=1e-4))
    assert figures["per_voxel"]["dice"] is figures["per_voxel"]["mean_dice"] is None
    assert main(["adopt", "--data", str(tmp_path / "data"), "--into", str(tmp_path / "ours")]) == 0
    assert read_json(tmp_path / "ours" / PIPELINE / CALIBRATION) == read_json(BUNDLES / PIPELINE / CALIBRATION)
    printed = capsys.readouterr().out
    assert "Dice" not in printed and "kept, since a new fit needs" in printed


@pytest.mark.parametrize(("offset", "better"), [(0, False), (4, True)])
def test_a_calibration_is_replaced_only_by_one_that_predicts_better(offset, better, detector):
    """Marks are nodules as often as the shipped curve says, or as if its logits were too low by `offset`."""
    rng, shipped, trials = np.random.default_rng(0), detector.pipeline.calibration, []
    for _ in range(10):
        marks = [
            Mark((20.0 * n, 0, 0), 8, detector=a, determiner=b) for n, (a, b) in enumerate(rng.normal(1, 2, (30, 2)))
        ]
        marks = [replace(mark, probability=shipped.probability(mark)) for mark in marks]
        true = [mark for mark in marks if rng.random() < replace(shipped, bias=shipped.bias + offset).probability(mark)]
        trials.append(
            Trial(
                False,
                [Sphere(mark.center_lps_mm, 8) for mark in true],
                [],
                marks,
                {mark.probability: mark for mark in marks},
            )
        )
    assert refit_is_better(detector.pipeline, trials) == better
