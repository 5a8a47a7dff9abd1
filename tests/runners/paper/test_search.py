"""The searches, on costs with a known best point."""

import math

import pytest

from timetrial.runners.paper import search

RATES = [0.001, 0.003, 0.01]


def bowl(**best):
    def cost(point):
        return sum(math.log(point[name] / value) ** 2 for name, value in best.items()), 0.0

    return cost


def replay(axes, cost, method="descent", budget=24):
    return search.replay(method, axes, budget, 0, cost)


@pytest.mark.parametrize("method", ["descent", "grid"])
def test_it_finds_a_best_point_inside_the_lists(method):
    found = replay({"lr": RATES, "steps": [16, 1, 4, 2, 8]}, bowl(lr=0.003, steps=8), method)
    assert (found.best, found.edges(), found.pending) == ({"lr": 0.003, "steps": 8}, {}, [])
    assert len(found.tried) == {"descent": 9, "grid": 15}[method]
    assert len({str(point) for point, _ in found.tried}) == len(found.tried)


@pytest.mark.parametrize("method", ["descent", "grid"])
@pytest.mark.parametrize(("best", "found"), [(0.1, 0.11), (0.0001, 0.00011)])
def test_it_widens_until_the_best_value_is_inside(method, best, found):
    done = replay({"lr": RATES}, bowl(lr=best), method)
    assert (done.best, done.edges(), done.was_cut_short) == ({"lr": found}, {}, False)


def test_an_edge_remains_when_the_budget_ends():
    found = replay({"lr": RATES}, bowl(lr=100), budget=5)
    assert (len(found.tried), found.edges(), found.was_cut_short) == (5, {"lr": "upper"}, True)


def test_a_round_that_is_cut_short_tries_each_hyperparameter():
    found = replay({"a": [1, 2, 3, 4, 5], "b": [1, 2, 3, 4, 5]}, bowl(a=3, b=3), budget=3)
    assert [point for point, _ in found.tried] == [
        {"a": 3, "b": 3},
        {"a": 2, "b": 3},
        {"a": 3, "b": 2},
    ]


@pytest.mark.parametrize(
    ("name", "values", "sign", "added"),
    [
        ("beta2", [0.9, 0.99], -1, [0.99908, 0.999916]),
        ("momentum", [0.8, 0.9], 1, [0.64, 0.44]),
        ("learning_rate", [0.3, 0.6], -1, [1.2, 2.4]),
        ("weight_decay", [0.0, 0.1], -1, [0.3, 0.9]),
        ("weight_decay", [0.0, 0.1], 1, []),
        ("frequency", [5, 20], 1, [1]),
        ("frequency", [5, 20], -1, [80, 320]),
        ("step_hint_factor", [0.5, 1.0], -1, []),
        ("switch", [0, 1], -1, []),
        ("shift", [-1.0, -0.5], 1, [-1.5, -2.0]),
        ("nesterov", [False, True], -1, []),
    ],
)
def test_what_lies_beyond_an_edge(name, values, sign, added):
    found = replay({name: values}, lambda point: (sign * point[name], 0.0), budget=4)
    new = [point[name] for point, _ in found.tried[2:]]
    assert new == pytest.approx(added, abs=1e-5)
    assert [type(value) for value in new] == [type(value) for value in added]


def test_text_and_lists_are_choices_without_an_edge():
    axes = {"schedule": ["wsd", "cosine", "linear"], "betas": [[0.9, 0.9], [0.9, 0.99]]}
    found = replay(axes, lambda p: ((p["schedule"] != "linear") - p["betas"][1], 0.0))
    assert (found.best, found.edges()) == ({"schedule": "linear", "betas": [0.9, 0.99]}, {})


@pytest.mark.parametrize("method", search.METHODS)
def test_a_replay_asks_for_each_point_once_and_ends_as_an_unbroken_search(method):
    axes, cost, known = {"lr": RATES, "decay": [2, 4]}, bowl(lr=0.05, decay=4), {}

    def stored(point):
        return known.get(str(point))

    while (found := replay(axes, stored, method, 12)).pending:
        assert not known.keys() & set(map(str, found.pending))
        known |= {str(point): cost(point) for point in found.pending}
    assert found.tried == replay(axes, cost, method, 12).tried
    assert len(known) == len(found.tried) <= 12


def test_a_larger_budget_goes_on_from_a_smaller_one():
    small, large = (replay({"lr": RATES}, bowl(lr=100), budget=n).tried for n in (4, 8))
    assert large[:4] == small


def test_halton_widens_a_range_for_its_last_points():
    axes = {"lr": {"min": 0.001, "max": 0.01, "scaling": "log"}}
    inside, beyond = (replay(axes, bowl(lr=best), "halton") for best in (0.003, 0.015))
    assert len(inside.tried) == len(beyond.tried) == 24
    assert max(point["lr"] for point, _ in inside.tried) <= 0.01 < beyond.best["lr"]
    assert inside.edges() == {}
    assert replay(axes, bowl(lr=1), "halton").edges() == {"lr": "upper"}


@pytest.mark.parametrize("method", search.METHODS)
def test_without_any_result_there_is_no_best_point(method):
    found = replay({"lr": RATES}, lambda point: search.NO_RESULT, method)
    assert (found.best, found.edges(), found.pending) == (None, {}, [])
