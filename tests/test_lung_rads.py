import random
from dataclasses import replace

import pytest

from nodule_cad import InputError, Observation, lung_rads
from nodule_cad.store.results import mean_size_mm

RANK = ["1", "2", "3", "4A", "4B"].index


def solid(day, size, **more):
    return Observation(day=day, texture="solid", size_mm=size, solid_mm=size, **more)


def part(day, size, solid_mm):
    return Observation(day=day, texture="part-solid", size_mm=size, solid_mm=solid_mm)


def glass(day, size):
    return Observation(day=day, texture="ground-glass", size_mm=size, solid_mm=0)


def names(*history):
    """The category after each exam."""
    return [lung_rads(history[: count + 1]).name for count in range(len(history))]


@pytest.mark.parametrize(
    ("history", "category"),
    [
        ([solid(0, 5.6), solid(365, 7.0)], "3"),
        ([solid(0, 7.5), solid(183, 8.9)], "4A"),
        ([solid(0, 15.3), solid(92, 14.0)], "4B"),
        ([solid(0, 3.0), solid(730, 5.9)], "4A"),
        ([solid(0, 9), solid(1096, 13)], "4B"),
        ([part(0, 14, 5.6), part(183, 14, 7.0)], "4A"),
        ([glass(0, 14), part(1461, 14, 5)], "4B"),
        ([part(0, 12, 3), solid(365, 12)], "4B"),
        ([glass(0, 7), solid(365, 7)], "4B"),
        ([glass(0, 29.5), glass(365, 30.5)], "3"),
        ([glass(0, 33), glass(1096, 35)], "2"),
    ],
)
def test_histories_that_were_once_talked_down(history, category):
    assert lung_rads(history).name == category


@pytest.mark.parametrize(
    ("earlier", "now", "limit", "below", "at"),
    [
        ([], solid, 6, "2", "3"),
        ([], solid, 8, "3", "4A"),
        ([], solid, 15, "4A", "4B"),
        ([solid(0, 0)], solid, 4, "2", "3"),
        ([solid(0, 0)], solid, 6, "3", "4A"),
        ([solid(0, 0)], solid, 8, "4A", "4B"),
        ([solid(0, 2)], solid, 3.6, "2", "4A"),
        ([solid(0, 2)], solid, 8, "4A", "4B"),
        ([], lambda day, size: part(day, size, 3), 6, "2", "3"),
        ([solid(0, 0)], lambda day, size: part(day, size, 3), 6, "3", "4A"),
        ([], lambda day, size: part(day, 20, size), 6, "3", "4A"),
        ([], lambda day, size: part(day, 20, size), 8, "4A", "4B"),
        ([solid(0, 0)], lambda day, size: part(day, 20, size), 4, "4A", "4B"),
        ([glass(0, 20)], lambda day, size: part(day, 20, size), 4, "4A", "4B"),
        ([part(0, 20, 2)], lambda day, size: part(day, 20, size), 3.6, "3", "4A"),
        ([], glass, 30, "2", "3"),
        ([glass(0, 0)], glass, 30, "2", "3"),
        ([glass(0, 10)], glass, 30, "2", "3"),
        ([glass(0, 31)], glass, 32.6, "2", "3"),
    ],
)
def test_each_boundary(earlier, now, limit, below, at):
    categories = [lung_rads([*earlier, now(30, size)]) for size in (limit - 0.1, limit)]
    assert [category.name for category in categories] == [below, at]
    assert f"{limit:.1f} mm" in categories[1].rule


def test_a_stable_nodule_steps_down_from_the_category_that_it_had():
    assert names(*(solid(day, 10) for day in (0, 88, 89, 269, 270, 999))) == ["4A", "4A", "3", "3", "2", "2"]
    assert names(solid(0, 0), solid(365, 7), solid(460, 7)) == ["1", "4A", "3"]
    assert names(solid(0, 5), solid(90, 7), solid(180, 7), solid(365, 7.1)) == ["2", "4A", "3", "2"]
    assert names(solid(0, 9), solid(365, 4)) == ["4A", "3"]


def test_4b_comes_down_only_by_shrinking_and_never_below_its_size():
    assert names(solid(0, 9), solid(90, 11), solid(999, 11)) == ["4A", "4B", "4B"]
    assert names(solid(0, 20), solid(90, 12), solid(999, 12), solid(1200, 0)) == ["4B", "4A", "4A", "1"]


def test_slow_growth_over_several_exams_is_4b():
    assert names(solid(0, 4), solid(365, 4.8), solid(730, 5.5), solid(1096, 5.6)) == ["2", "2", "2", "4B"]
    assert names(solid(0, 3), solid(365, 3.9), solid(730, 3.8), solid(1096, 4.7))[-1] == "4B"
    assert names(part(0, 10, 3), part(365, 11, 3), part(730, 12, 3)) == ["3", "2", "4B"]
    assert names(glass(0, 10), glass(365, 15), glass(730, 20)) == ["2", "2", "2"]


def test_benign_calcification_is_1_unless_the_nodule_grows():
    sizes = ((0, 20), (365, 21), (730, 22), (1096, 22))
    assert names(*(solid(day, size, calcified=True) for day, size in sizes)) == ["1", "1", "4B", "4B"]


def test_calcification_does_not_make_a_mass_benign():
    assert [lung_rads([solid(0, size, calcified=True)]).name for size in (30, 30.1)] == ["1", "4B"]


def test_sizes_round_half_up():
    assert [mean_size_mm(6.0, 5.9), mean_size_mm(6.3, 6.2), mean_size_mm(8.0, 7.8)] == [6.0, 6.3, 7.9]
    assert [lung_rads([solid(0, size)]).name for size in (5.94, 5.95)] == ["2", "3"]


@pytest.mark.parametrize(
    "history",
    [
        list,
        lambda: [solid(9, 5), solid(0, 5)],
        lambda: [solid(0, float("nan"))],
        lambda: [Observation(0, "hazy", 5, 0)],
    ],
)
def test_a_history_that_makes_no_sense_is_refused(history):
    with pytest.raises(InputError):
        lung_rads(history())


def histories(seed, count=1500):
    """Two to five exams of a nodule that drifts about the boundaries, and now and then changes class or is not seen."""
    rng = random.Random(seed)
    for _ in range(count):
        day, size, share, history = 0, rng.choice([4, 6, 8, 15, 30]), rng.choice([0, 0.3, 0.6, 1]), []
        for _ in range(rng.randint(2, 5)):
            size = round(max(2, size + rng.gauss(0.2, 1.3)), 1)
            share = rng.choice([0, 0.3, 0.6, 1]) if rng.random() < 0.15 else share
            texture = {0: "ground-glass", 1: "solid"}.get(share, "part-solid")
            seen = size if rng.random() < 0.95 else 0
            history.append(Observation(day, texture, seen, round(seen * share, 1), calcified=rng.random() < 0.03))
            day += rng.choice([30, 92, 183, 365, 1096])
        yield rng, history


@pytest.mark.parametrize("seed", range(4))
def test_a_larger_latest_look_never_lowers_the_category(seed):
    for rng, (*earlier, now) in histories(seed):
        larger = replace(now, size_mm=now.size_mm + rng.choice([0.1, 0.5, 1, 2, 8]))
        assert RANK(lung_rads([*earlier, larger]).name) >= RANK(lung_rads([*earlier, now]).name), (earlier, now, larger)


@pytest.mark.parametrize("seed", range(4))
def test_a_larger_solid_part_in_a_known_nodule_never_lowers_the_category(seed):
    for rng, (*earlier, now) in histories(seed):
        if not earlier[-1].size_mm or now.texture == "solid":
            continue
        solid_mm = now.solid_mm + rng.choice([0.1, 0.5, 1, 2, 8])
        # The guideline itself rates a solid nodule of 8 to 15 mm below a solid part of that size, unless it became so.
        is_solid = solid_mm >= now.size_mm and earlier[-1].texture != "solid"
        denser = replace(now, texture="solid" if is_solid else "part-solid", solid_mm=min(solid_mm, now.size_mm))
        assert RANK(lung_rads([*earlier, denser]).name) >= RANK(lung_rads([*earlier, now]).name), (earlier, now, denser)


@pytest.mark.parametrize("seed", range(4))
def test_a_nodule_that_crossed_a_boundary_is_never_stepped_down(seed):
    for _, (*earlier, now) in histories(seed):
        before, alone = (RANK(lung_rads([replace(look, calcified=False)]).name) for look in (earlier[-1], now))
        if alone > before and not now.calcified:
            assert RANK(lung_rads([*earlier, now]).name) >= max(alone, RANK(lung_rads(earlier).name)), (earlier, now)


@pytest.mark.parametrize("seed", range(4))
def test_time_alone_never_lowers_4b(seed):
    for rng, history in histories(seed):
        if lung_rads(history).name == "4B":
            later = replace(history[-1], day=history[-1].day + rng.choice([1, 92, 365, 5000]))
            assert lung_rads([*history, later]).name == "4B", history
