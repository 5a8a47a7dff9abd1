"""Facts that only some records state: libraries, the data's whole fingerprint, the model built."""

import pytest
from synthetic_runs import hit_at, load, only_result, warnings_of, write_trial

from timetrial.scoring import optimizers


def board_of(root, *changes):
    for study, change in enumerate(changes):
        write_trial(root / "a", hit_at(10), study=study, **change)
    return load(root)


def pooled(board):
    """The numbers of the studies in each cell."""
    results = (result for entry in board.entries for result in entry.results.values())
    return sorted("".join(trial.place.study[-1] for trial in one.trials) for one in results)


@pytest.mark.parametrize(
    ("key", "owner"), [("submission__packages", "plug-in's"), ("workload_packages", "workload's")]
)
def test_two_versions_of_a_library_are_two_entries(tmp_path, key, owner):
    listed = [{"soap": "1.0"}, {"soap": "1.0", "late": "3"}, {"soap": "2.0"}]
    board = board_of(tmp_path / "two", *({key: one} for one in listed), {})
    assert pooled(board) == ["01", "2", "3"] and len(board.columns) == 1
    assert [entry.name for entry in board.entries] == [
        f"a [{owner} soap: {version}]" for version in ("1.0", "2.0", "not recorded")
    ]
    board = board_of(tmp_path / "one", *({key: one} for one in listed[:2]), {})
    assert (pooled(board), warnings_of(board)) == (["012"], "")


def test_a_plugins_library_holds_for_all_workloads_and_modes(tmp_path):
    old, new = ({"submission__packages": {"soap": version}} for version in "12")
    board = board_of(tmp_path, old, new | {"workload": "big"}, new | {"precision__mode": "bf16"})
    assert len(board.entries) == 3
    for optimizer in optimizers.find_optimizers(board):
        assert len({entry.fact("plug-in's soap") for entry in optimizer.entries}) == 1


def data(whole, sampled):
    return {"data": {"revision": 3, "fingerprint": whole, "sampled_fingerprint": sampled}}


OLD = {"data": {"fingerprint": "s"}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([OLD, {"data": {"fingerprint": "s", "revision": 2}}, data("w", "s")], ["012"]),
        ([OLD, data("w", "s"), data("w", "saved again")], ["012"]),
        ([OLD, data("w", "s"), data("one label edited", "s")], ["0", "1", "2"]),
        ([OLD, data("w", "t")], ["0", "1"]),
        ([OLD, data("s", None)], ["0", "1"]),
    ],
)
def test_a_sampled_fingerprint_pools_with_its_only_whole_one(tmp_path, changes, expected):
    board = board_of(tmp_path, *changes)
    assert (pooled(board), len(board.columns)) == (expected, len(expected))


@pytest.mark.parametrize(
    ("built", "columns"),
    [
        ([("jax", "j"), ("pytorch", "p"), ("pytorch", None)], ["012"]),
        ([("jax", None), ("pytorch", "p")], ["01"]),
        ([("pytorch", "narrow"), ("pytorch", "wide"), ("pytorch", None)], ["0", "1", "2"]),
        ([("jax", "j"), ("jax", None), ("pytorch", "p"), ("pytorch", "q")], ["01", "2", "3"]),
    ],
)
def test_two_models_from_one_file_are_two_workloads(tmp_path, built, columns):
    board = board_of(tmp_path, *({"framework": f, "model_structure": s} for f, s in built))
    ran = ([t for _, one in board.on(column) for t in one.trials] for column in board.columns)
    assert sorted("".join(sorted(t.place.study[-1] for t in one)) for one in ran) == columns


def test_a_later_rule_parts_records_only_where_it_is_set(tmp_path):
    assert only_result(board_of(tmp_path / "unset", {}, {"rules__later": None})).time_sec == 10
    assert pooled(board_of(tmp_path / "set", {}, {"rules__later": 0.05})) == ["0", "1"]
