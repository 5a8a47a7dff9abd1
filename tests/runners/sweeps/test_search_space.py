import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from timetrial.common.errors import UsageError
from timetrial.runners.sweeps import search_space

RANGES = {
    "rate": {"min": 1e-4, "max": 1.0, "scaling": "log"},
    "share": {"min": -1, "max": 1, "scaling": "linear"},
    "kind": {"feasible_points": ["a", True, 3, 0.5]},
}


def read(folder, text):
    path = folder / "space.json"
    path.write_bytes((text if isinstance(text, str) else json.dumps(text)).encode())
    return search_space.read(str(path))


def test_listed_points_are_used_in_order_with_their_types(tmp_path):
    listed = [{"a": 1, "b": "x"}, {"b": False, "a": 2.0}, {"a": 3, "b": 0}]
    assert repr(read(tmp_path, listed).points(2, seed=5)) == repr(listed[:2])


def test_a_number_in_quotes_stays_text_and_gets_a_warning(tmp_path, capsys):
    assert read(tmp_path, [{"lr": "1e-3", "kind": "l2"}]).listed == [{"lr": "1e-3", "kind": "l2"}]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'lr' of point 1 is in quotes" in warning


def test_samples_cover_each_range_more_evenly_than_chance(tmp_path):
    points = read(tmp_path, RANGES).points(120, seed=1)
    decades = [math.floor(math.log10(point["rate"])) for point in points]
    assert all(abs(decades.count(decade) - 30) <= 2 for decade in (-4, -3, -2, -1))
    assert abs(sum(point["share"] < 0 for point in points) - 60) <= 2
    kinds = [repr(point["kind"]) for point in points]
    assert [kinds.count(kind) for kind in ("'a'", "True", "3", "0.5")] == [30] * 4


@given(seed=st.integers(0, 2**48), count=st.integers(1, 20))
def test_a_point_depends_on_the_seed_and_not_on_the_count_or_the_order(seed, count):
    space = search_space.SearchSpace(dimensions=RANGES)
    backwards = search_space.SearchSpace(dimensions=dict(reversed(RANGES.items())))
    assert space.points(count, seed) == backwards.points(20, seed)[:count]
    assert space.points(1, seed) != space.points(1, seed + 1)


def test_a_file_saved_on_windows_or_in_capitals_reads_the_same(tmp_path):
    text = json.dumps(RANGES, indent=1).replace("\n", "\r\n\r\n")
    text = "\ufeff" + text.replace('"log"', '"Log"').replace('"min"', '"MIN"')
    assert read(tmp_path, text) == read(tmp_path, RANGES)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"lr": {"min": 1, "max": 2, "scaling": "lgo"}}, "'lr': unknown scaling 'lgo'"),
        ({"lr": {"min": 3, "max": 2, "scaling": "log"}}, "min of 'lr' .3. is above its max"),
        ({"lr": {"min": 0, "max": 2, "scaling": "log"}}, "'lr' has log scaling"),
        ({"lr": {"min": 1, "max": 2}}, "'lr' has no 'scaling'"),
        ({"lr": {"min": "1", "max": 2, "scaling": "log"}}, "of 'lr' must be finite numbers"),
        ({"lr": {"feasible": [1]}}, "'lr'.*Did you mean 'feasible_points'"),
        ({"lr": {"feasible_points": []}}, "of 'lr' must be a list"),
        ({"lr": {"feasible_points": [1], "min": 1}}, "'lr' has both"),
        ([{"lr": {"min": 1}}], "'lr' of point 1 must be a finite number"),
        ({"betas": [0.9, math.inf]}, "'betas' must be a finite number"),
        ('{"lr": [[[[[[[[[1]]]]]]]]]}', "'lr' has lists more than 8 deep"),
        ([{"lr": 1}, {"lr": math.nan}], "'lr' of point 2 must be a finite number"),
        ([{"learning-rate": 1}], "'learning-rate' can't name a hyperparameter"),
        ([{"lambda": 1}], "'lambda' can't name"),
        ('[{"lr": 1, "lr": 2}]', "'lr' is given twice"),
        ("[]", "not empty"),
        ('{"lr": ', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(tmp_path, space, message):
    with pytest.raises(UsageError, match=f"space.json.*{message}"):
        read(tmp_path, space)


@pytest.mark.parametrize(
    ("value", "axis", "end"),
    [
        (2e-4, RANGES["rate"], "lower"),
        (0.1, RANGES["rate"], None),
        (1.0, [None, 0.1, 1.0], "upper"),
        (None, [None, 0.1, 1.0], None),
        (0, [0, 0.1], None),
        (0.1, [0.1, 0.1, "auto"], None),
    ],
)
def test_an_edge_is_an_end_of_a_range_or_of_a_lists_numbers(value, axis, end):
    assert search_space.edge(value, axis) == end
