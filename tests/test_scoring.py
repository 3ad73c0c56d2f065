import json

import numpy as np
import pytest

from data_prep.annotations.tables import Sphere, read_spheres
from nodule_cad import InputError
from nodule_cad.cli import main
from nodule_cad.scoring.composite import composite_cpm
from nodule_cad.scoring.froc import RATES, Froc, score_scan
from nodule_cad.scoring.statistics import precision_recall, rates

NODULE = Sphere((0, 0, 0), 10)


def test_the_challenges_own_result_is_reproduced(tables, tmp_path, capsys):
    folder = tables / "luna16"
    arguments = [folder / "scored" / "subset9_submission.csv", "--scans", folder / "scored" / "subset9_seriesuids.csv"]
    arguments += ["--annotations", folder / "annotations.csv", "--excluded", folder / "annotations_excluded.csv"]
    assert main(["froc", *map(str, arguments), "--json", "--plot", str(tmp_path / "froc.png")]) == 0
    found = json.loads(capsys.readouterr().out)
    names = ("true_positives", "false_positives", "false_negatives", "marks", "marks_on_excluded", "repeated_hits")
    assert [found[name] for name in names] == [104, 986, 1, 1499, 358, 51]
    curve = np.loadtxt(folder / "scored" / "subset9_froc.txt", delimiter=",")
    assert found["sensitivity"] == pytest.approx(np.interp(RATES, curve[:, 0], curve[:, 1]), abs=1e-6)
    assert found["cpm_interval"][0] < found["cpm"] < found["cpm_interval"][1]
    assert (tmp_path / "froc.png").read_bytes().startswith(b"\x89PNG")


def test_hits_repeats_and_exclusions():
    marks = [[4.9, 0, 0, 0.6], [0, 1, 0, 0.8], [5, 0, 0, 0.7], [50, 0, 0, 0.9]]
    score = score_scan(np.array(marks), [NODULE], [Sphere((50, 0, 0), 2), Sphere((0, 0, 0), 4)])
    assert (score.hits.tolist(), score.false_scores.tolist(), score.on_excluded, score.repeated) == ([0.8], [0.7], 1, 1)


def test_only_marks_strictly_above_the_101st_are_kept():
    marks = np.column_stack([np.full((103, 3), 99), [0.9] * 98 + [0.5] * 5])
    assert score_scan(marks, []).marks == 98


def test_scans_without_marks_set_the_rate():
    one = score_scan(np.array([[0, 0, 0, 0.5], [99, 0, 0, 0.9]]), [NODULE])
    assert Froc([one, *[score_scan(np.zeros((0, 4)), [])] * 3]).summary()["sensitivity"] == [0, 1, 1, 1, 1, 1, 1]
    assert Froc([score_scan(np.zeros((0, 4)), [NODULE])]).summary()["cpm"] == 0


@pytest.mark.parametrize("seed", range(8))
def test_the_curve_depends_on_ranks_alone_and_false_marks_never_help(seed):
    rng = np.random.default_rng(seed)
    scans = [np.column_stack([rng.normal(0, 7, (20, 3)), rng.random(20)]) for _ in range(6)]

    def sensitivity(change):
        return np.interp(RATES, *Froc([score_scan(change(marks), [NODULE]) for marks in scans]).curve())

    plain = sensitivity(lambda marks: marks)
    assert (np.diff(plain) >= 0).all()
    assert sensitivity(lambda marks: rng.permutation(marks) * [1, 1, 1, 7] - [0, 0, 0, 3]) == pytest.approx(plain)
    assert (sensitivity(lambda marks: np.vstack([marks, [99, 0, 0, rng.random()]])) <= plain).all()


def test_the_composite_by_hand():
    false = [np.array([0.9, 0.5]), np.array([0.7])]
    found = composite_cpm(np.array([0.95, 0.9, 0.6, -np.inf]), false)
    assert found["sensitivity"] == [0.25, 0.25, 0.5, 0.75, 0.75, 0.75, 0.75]


def test_the_papers_metrics_by_hand():
    assert list(rates(np.array([6, 2, 4, 8])).values()) == pytest.approx([0.7, 0.6, 0.8, 0.75, 2 / 3])
    assert precision_recall(np.array([1, 0, 1]), np.array([0, 1, 0]), 4)["area"] == pytest.approx(1 / 4 + 2 / 3 / 4)


SAVED = {
    "clean": "seriesuid,coordX,coordY,coordZ,diameter_mm\n007,1.5,-2,3,6.25\n",
    "semicolons": "\ufeffSeriesUID;CoordX;coordy;COORDZ;Diameter_mm\r\n\r\n007;1,5;-2;3;6,25\r\n;;;;\r\n",
    "title": 'Our nodules,,,,\nseriesuid,coordX,coordY,coordZ,diameter_mm\n007,"1,5",-2,3,"6,25"\n',
    "tabs": "seriesuid\tdiameter_mm\tcoordX\tcoordY\tcoordZ\tnote\n007\t6.25\t1.5\t-2\t3\tsee, above\n",
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_as_spreadsheets_save_it(text, tmp_path):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8", newline="")
    assert read_spheres([tmp_path / "a.csv"]) == {"007": [Sphere((1.5, -2, 3), 6.25)]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [("a,1,5,2,3,6", "6 cells under 5"), ("a,1,2,3,6 mm", "plain number"), ("a,1,2,,6", "coordZ is empty")],
)
def test_an_ambiguous_row_is_named(row, cause, tmp_path):
    (tmp_path / "a.csv").write_text(f"seriesuid,coordX,coordY,coordZ,diameter_mm\n{row}\n")
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read_spheres([tmp_path / "a.csv"])


def test_froc_matches_ids_that_lost_their_zeros_and_refuses_strangers(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(SAVED["clean"].replace("007", "7"))
    (tmp_path / "scans.csv").write_text("007\n008\n")
    for name, status in (("007", 0), ("other", 1)):
        (tmp_path / "marks.csv").write_text(f"seriesuid;coordX;coordY;coordZ;probability\n{name};1;-2;3;0,9\n")
        assert main(["froc", str(tmp_path / "marks.csv"), "--annotations", str(tmp_path / "a.csv")]) == status
    printed = capsys.readouterr()
    assert "CPM 1.000" in printed.out and "Check the ids" in printed.err
