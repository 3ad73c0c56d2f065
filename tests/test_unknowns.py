"""What is unknown never lowers a category or a recommendation: cohorts and corrections through the commands."""

import shutil

import pytest
from stub_networks import SITES, get_series_uid, make_chest, write_visit
from support import nearest, rows, save, slices_of, table, write_series

from nodule_cad import Result
from nodule_cad.cli import main
from nodule_cad.clinical import calcium, measure
from nodule_cad.clinical.registration import Registration
from nodule_cad.clinical.texture import Contents

pytestmark = pytest.mark.usefixtures("module_stub_networks")
SITE = "right_upper"
WORK_UP = "Diagnostic work-up"


class History:
    """One patient's output directory, to which yearly visits are added."""

    def __init__(self, root, guideline="lung-rads"):
        self.root, self.output, self.guideline = root, root / "out", guideline

    def add_visit(self, year, lesions=(), **options):
        return self._detect(year, write_visit(self.root / str(year), lesions, year=year, **options))

    def add_volume(self, year, volume):
        uids = {"StudyInstanceUID": f"1.2.0.{year}", "SeriesInstanceUID": get_series_uid(year)}
        datasets = slices_of(volume, StudyDate=f"{year}0301", **uids)
        return self._detect(year, write_series(datasets, self.root / str(year)))

    def _detect(self, year, directory):
        flags = ["--follow-up", "--outputs", "tables", "--guideline", self.guideline]
        assert main(["detect", str(directory), "-o", str(self.output), *flags]) == 0
        return self.load_result(year)

    def delete_images(self, year):
        shutil.rmtree(self.root / str(year))

    def correct(self, year, action, site=None, **changes):
        header = ",".join(["seriesuid,action,coordX,coordY,coordZ", *changes])
        position = SITES.get(site, site) or ("", "", "")
        row = ",".join(map(str, [get_series_uid(year), action, *position, *changes.values()]))
        assert main(["correct", str(self.output), table(self.root / "corrections.csv", header, row)]) == 0
        return self.load_result(year)

    def load_result(self, year):
        return Result.load(self.output / get_series_uid(year) / "findings.json")


@pytest.fixture
def history(tmp_path):
    return History(tmp_path)


@pytest.mark.parametrize(("guideline", "recommendation"), [("lung-rads", WORK_UP), ("fleischner", "CT in 3 months")])
def test_not_compared_prior_keeps_later_exams_open(tmp_path, guideline, recommendation):
    history = History(tmp_path, guideline)
    history.add_visit(2021, {SITE: 17})
    history.delete_images(2021)
    for year in (2022, 2023):
        result = history.add_visit(year)
        (prior,), row = result.not_compared, rows(history.output / "scans.csv")[-1]
        assert (result.findings, prior.lung_rads, result.lung_rads, row["lung_rads"]) == ((), "4B", "4B", "4B")
        assert row["recommendation"].startswith(recommendation) and prior.advice.startswith(recommendation)
        assert all("nodule of 2021-03-01" in text for text in (row["message"], result.paragraph, result.warnings[0]))


@pytest.mark.parametrize(
    ("before_mm", "after_mm", "category", "assumption"),
    [(6, 9.5, "4B", "it may be"), (None, 7, "4A", "it may be new")],
)
def test_missing_prior_images_give_worst_possible_history(history, before_mm, after_mm, category, assumption):
    history.add_visit(2021, {SITE: before_mm} if before_mm else {})
    history.delete_images(2021)
    (finding,) = history.add_visit(2022, {SITE: after_mm}).findings
    assert (finding.change.status, finding.lung_rads) == ("not compared", category)
    assert assumption in finding.lung_rads_rule
    (later,) = history.add_visit(2023, {SITE: after_mm}).findings
    assert (later.change.status, later.lung_rads) == ("stable", {"4B": "4B", "4A": "3"}[category])


def test_nodule_may_be_new_since_a_refused_visit(history):
    (write_visit(history.root / "2021", {SITE: 6}, year=2021) / "020.dcm").unlink()
    write_visit(history.root / "2022", {SITE: 9.5}, year=2022)
    inputs = [str(history.root / year) for year in ("2021", "2022")]
    main(["detect", *inputs, "-o", str(history.output), "--follow-up", "--outputs", "tables"])
    scans = rows(history.output / "scans.csv")
    assert [(row["status"], row["lung_rads"]) for row in scans] == [("refused", ""), ("ok", "4B")]
    assert "it may be new" in scans[1]["recommendation_rule"]


def test_older_visit_locates_a_nodule_whose_latest_images_are_missing(history):
    for year in (2021, 2022):
        history.add_visit(year, {SITE: 9, "left_lower": 9})
    history.delete_images(2022)
    result = history.add_visit(2023, {SITE: 9})
    (finding,), (resolved,) = result.findings, result.gone
    assert [sighting.date[:4] for sighting in finding.history] == ["2021", "2022", "2023"]
    assert (finding.change.status, resolved.change.status, result.lung_rads) == ("stable", "gone", "2")


def test_failed_registration_gives_worst_possible_history(history, monkeypatch):
    history.add_visit(2021, {SITE: 6})
    monkeypatch.setattr(Registration, "agreement", property(lambda _: 0.0))
    result = history.add_visit(2022, {SITE: 9.5})
    assert (result.findings[0].change.status, result.lung_rads, len(result.not_compared)) == ("not compared", "4B", 1)


def test_unclear_position_gives_worst_possible_history_until_a_reader_resolves_the_prior(history, monkeypatch):
    history.add_visit(2021, {"left_lower": 17})
    monkeypatch.setattr(Registration, "likeness", lambda *_: 0.0)
    result = history.add_visit(2022, {SITE: 7})
    assert (result.findings[0].lung_rads, result.lung_rads) == ("4A", "4B")
    result = history.correct(2022, "resolve", result.not_compared[0].center_lps_mm)
    assert (result.lung_rads, result.warnings) == ("4A", ()) and "gone, according to a reader" in result.paragraph
    assert history.add_visit(2023, {SITE: 7}).lung_rads == "3"


@pytest.mark.parametrize("changes", [{}, {"size_mm": 16.5}], ids=["as outlined", "resized"])
def test_reader_added_lesion_is_measured_until_the_image_shows_it_absent(history, changes):
    assert not history.add_visit(2021, {SITE: 16}, missed=[SITE]).findings
    (added,) = history.correct(2021, "add", SITE, **changes).findings
    result = history.add_visit(2022, {SITE: 19}, missed=[SITE])
    (grown,) = result.findings
    assert (grown.track, grown.change.status, result.lung_rads, result.gone) == (added.track, "growing", "4B", ())
    assert grown.size_mm == pytest.approx(19, abs=1)
    (accepted,) = history.correct(2022, "reviewed").findings
    assert (accepted.size_mm, accepted.change.status) == (pytest.approx(grown.size_mm, abs=0.1), "growing")
    result = history.add_visit(2023)
    assert ([finding.change.status for finding in result.gone], result.lung_rads) == (["gone"], "1")


def test_shrunken_lesion_that_the_networks_miss_is_not_gone(history):
    history.add_visit(2021, {SITE: 19})
    result = history.add_visit(2022, {SITE: 8}, missed=[SITE])
    assert (len(result.not_compared), result.lung_rads) == (1, "4B")


def test_prior_lesion_that_the_networks_missed_is_not_new(history):
    history.add_visit(2021, {SITE: 12}, missed=[SITE])
    (finding,) = history.add_visit(2022, {SITE: 12}).findings
    assert (finding.change.status, finding.lung_rads) == ("stable", "3")


def test_nodule_that_reappears_after_absence_is_new(history):
    first, _, third = (history.add_visit(2021 + index, sizes) for index, sizes in enumerate(({SITE: 9}, {}, {SITE: 9})))
    (finding,) = third.findings
    assert (finding.change.status, finding.change.days, third.lung_rads) == ("new", 365, "4B")
    assert finding.track == first.findings[0].track and finding.history[1].size_mm == 0


@pytest.mark.parametrize(
    ("sizes_mm", "reader_sizes_mm", "status", "category"),
    [
        ((8.8, 12), (12, None), "growing", "4B"),
        ((8.8, 12), (None, 9.5), "growing", "4B"),
        ((8.8, 12), (10, 10.5), "stable", "3"),
        ((7, 7), (16, None), "stable", "4B"),
    ],
    ids=["reader then machine", "machine then reader", "reader twice", "machine undersizes"],
)
def test_sizes_are_compared_like_with_like(history, sizes_mm, reader_sizes_mm, status, category):
    for year, size_mm, reader_size_mm in zip((2021, 2022), sizes_mm, reader_sizes_mm, strict=True):
        result = history.add_visit(year, {SITE: size_mm})
        if reader_size_mm:
            result = history.correct(year, "edit", SITE, size_mm=reader_size_mm)
    assert (result.findings[0].change.status, result.lung_rads) == (status, category)
    assert ("between like measurements" in result.paragraph) == (None in reader_sizes_mm)


def test_reader_texture_does_not_hide_a_nodule_becoming_solid(history):
    history.add_visit(2021, {SITE: 10}, ground_glass=[SITE])
    history.correct(2021, "edit", SITE, texture="solid")
    assert history.add_visit(2022, {SITE: 10}).lung_rads == "4B"


@pytest.mark.parametrize(("diameter_mm", "categories"), [(17, ["4B", "4B", "4B"]), (12, ["4A", "4A", "3"])])
def test_truncated_nodule_keeps_its_category_and_is_no_reference_for_growth(history, diameter_mm, categories):
    chests = [make_chest({SITE: diameter_mm}, seed=seed) for seed in range(3)]
    first_blank_index = round(chests[1].grid.kji_from_lps(SITES[SITE])[0])
    chests[1].data[first_blank_index:] = -1024
    results = [history.add_volume(2021 + index, chest) for index, chest in enumerate(chests)]
    assert [result.lung_rads for result in results] == categories
    (first,), (truncated,), (last,) = (result.findings for result in results)
    assert (truncated.track, truncated.change.status) == (first.track, "not compared")
    assert (last.track, last.change.status, last.change.days, results[2].gone) == (first.track, "stable", 730, ())


def test_nodule_between_two_slices_is_not_gone(history):
    history.add_volume(2021, make_chest({SITE: 7}))
    # Slices 10 mm apart that miss the nodule have the same voxels as those of a chest without it.
    result = history.add_volume(2022, make_chest(seed=1, spacing_kji_mm=(10, 1.75, 1.75)))
    assert (len(result.not_compared), result.lung_rads) == (1, "3")
    result = history.add_volume(2023, make_chest(seed=2))
    assert ([prior.change.status for prior in result.gone], result.lung_rads) == (["gone"], "1")


def test_growth_counts_when_a_denser_nodule_is_classified_as_less_solid(history, monkeypatch):
    history.add_volume(2021, make_chest({SITE: 6.5}, spacing_kji_mm=(6, 1.75, 1.75)))
    monkeypatch.setattr(measure, "classify_texture", lambda *_: Contents("ground-glass", 0.0))
    result = history.add_volume(2022, make_chest({SITE: 12}, seed=1, spacing_kji_mm=(6, 1.75, 1.75)))
    assert (result.findings[0].change.status, result.lung_rads) == ("growing", "4B")


@pytest.mark.parametrize(
    ("changes", "category", "recommendation"),
    [
        ({"size_mm": 11}, "1", "No follow-up."),
        ({"size_mm": 25}, "4B", "CT in 3 months"),
        ({"texture": "part-solid", "solid_mm": 9}, "4B", "PET/CT"),
    ],
)
def test_calcification_lapses_with_a_contradicting_edit(tmp_path, monkeypatch, changes, category, recommendation):
    # The stub detector proposes only soft tissue, so the calcium thresholds are lowered to that.
    monkeypatch.setattr(calcium, "CALCIFIED_CORE_HU", -100)
    monkeypatch.setattr(calcium, "CALCIUM_HU", -300)
    history = History(tmp_path, "fleischner")
    assert history.add_visit(2021, {SITE: 10}).lung_rads == "1"
    result = history.correct(2021, "edit", SITE, **changes)
    assert result.lung_rads == category and result.recommendation.startswith(recommendation)
    result = history.add_visit(2022, {SITE: 10})
    assert result.lung_rads == category and result.recommendation.startswith("No follow-up") == (category == "1")


def test_fleischner_detects_slow_growth_of_a_small_nodule(tmp_path):
    history = History(tmp_path, "fleischner")
    results = [history.add_visit(2021 + index, {SITE: size_mm}) for index, size_mm in enumerate((3.5, 5.4, 6.4))]
    assert [result.findings[0].change.status for result in results[1:]] == ["stable", "stable"]
    assert results[1].recommendation.startswith("No follow-up") and results[2].recommendation.startswith(WORK_UP)


def test_confirmed_infection_keeps_the_category_of_a_growing_nodule(history):
    history.add_visit(2021, {SITE: 7})
    positions = [(x + dx, y, z) for name, (x, y, z) in SITES.items() if name != SITE for dx in (-11, 0, 11)]
    result = history.add_visit(2022, {SITE: 11} | dict.fromkeys(positions, 5))
    assert "would keep the exam at 4B" in result.suggestions[0]
    result = history.correct(2022, "apply")
    assert result.lung_rads == "4B" and result.recommendation.startswith(WORK_UP)


@pytest.mark.parametrize(
    ("guideline", "changes", "category", "recommendation"),
    [
        ("lung-rads", {"size_mm": 25}, "4B", WORK_UP),
        ("fleischner", {"size_mm": 25}, "4B", "CT in 3 months"),
        ("fleischner", {"texture": "part-solid", "solid_mm": 4}, "3", "CT in 3 to 6 months"),
    ],
)
def test_juxtapleural_confirmation_lapses_with_its_conditions(tmp_path, guideline, changes, category, recommendation):
    history, position = History(tmp_path, guideline), (-40.0, 12.0, 3.0)  # On a fissure.
    assert "juxtapleural" in nearest(history.add_visit(2021, {position: 7.5}).findings, position).suggestions[0]
    assert history.correct(2021, "apply", position).lung_rads == "2"
    result = history.correct(2021, "edit", position, **changes)
    assert result.lung_rads == category and result.recommendation.startswith(recommendation)
    assert not result.findings[0].benign and "no longer applies" in result.findings[0].suggestions[-1]


@pytest.mark.parametrize(
    ("scan_date", "prior_date", "option"),
    [
        ("2024-01-01", "0001-01-01", "prior_date"),
        ("2024-01-01", "1900-01-01", "prior_date"),
        ("9999-12-31", "2024-01-01", "scan_date"),
    ],
)
def test_placeholder_date_is_refused(tmp_path, scan_date, prior_date, option):
    scan, prior = (str(save(make_chest({SITE: 9}, seed=seed), tmp_path / f"{seed}.nii")) for seed in (1, 2))
    dates = ["--scan-date", scan_date, "--prior-date", prior_date]
    assert main(["detect", scan, "--prior", prior, *dates, "-o", str(tmp_path / "out")]) != 0
    (row,) = rows(tmp_path / "out" / "scans.csv")
    assert (row["status"], row["lung_rads"]) == ("refused", "") and f"placeholder. Set {option}" in row["message"]
