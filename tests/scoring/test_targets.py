import json

import pytest

from timetrial.common.errors import UsageError
from timetrial.common.metrics import Metric
from timetrial.scoring.targets import Target, read_targets

WMT = {"target_metric_name": "bleu", "validation_target_value": 30.5, "step_hint": 10}
GOOD = {"_comment": "", "base_workloads": ["wmt"], "workloads": {"wmt": WMT}}


def read(folder, content):
    content = content if isinstance(content, str) else json.dumps(content)
    (folder / "targets.json").write_bytes(content.encode())
    return read_targets(str(folder / "targets.json"))


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    content = "\ufeff" + json.dumps(GOOD, indent=1).replace("\n", "\r\n").replace("bleu", "BLEU")
    found = read(tmp_path, content)
    assert found.base_workloads == ("wmt",)
    assert found.targets["wmt"].resolve([]) == Target(Metric("bleu", True), 30.5)


def resolve(folder, name, stated, recorded):
    fields = WMT | {"target_metric_name": name, "higher_is_better": stated}
    given = read(folder, {"workloads": {"wmt": fields}}).targets["wmt"]
    return given.resolve([Metric(*each) for each in recorded]).metric


@pytest.mark.parametrize(
    ("name", "stated", "recorded", "higher_is_better"),
    [
        ("bleu", None, [], True),
        ("wer", False, [("bleu", True)], False),
        ("F1", None, [("F1", True)], True),
        ("loss", None, [("loss", True)], True),
        ("Accuracy", None, [("Accuracy", False)], False),
        ("Regret", False, [("F1", True)], False),
    ],
)
def test_the_direction_is_the_records_then_algoperfs_then_the_files(
    tmp_path, name, stated, recorded, higher_is_better
):
    assert resolve(tmp_path, name, stated, recorded) == Metric(name, higher_is_better)


@pytest.mark.parametrize(
    ("name", "stated", "recorded", "cause"),
    [
        ("blue", None, [], "Did you mean 'bleu'"),
        ("regret", None, [("F1", True)], "add 'higher_is_better'"),
        ("F1", False, [("F1", True)], "contradicts the records, where a higher F1"),
        ("wer", True, [], "contradicts AlgoPerf, where a lower wer"),
        ("f1", False, [("F1", True)], "spell 'f1' as 'F1'"),
        ("F1", None, [("F1", True), ("F1", False)], "the records disagree"),
    ],
)
def test_a_direction_is_never_guessed(tmp_path, name, stated, recorded, cause):
    with pytest.raises(UsageError, match=rf"(?s)targets\.json.*{cause}"):
        resolve(tmp_path, name, stated, recorded)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"workloads": {}, "workloads": {}}', "'workloads' is given twice"),
        ({}, "'workloads' must map"),
        (GOOD | {"base_workload": []}, "Did you mean 'base_workloads'"),
        (GOOD | {"base_workloads": ["wnt"]}, "Did you mean 'wmt'"),
        (GOOD | {"base_workloads": []}, "must be a list of names"),
        (GOOD | {"held_out_workloads": ["wmt"]}, "held-out"),
        ({"workloads": {"wmt": 30}}, "needs a 'target_metric_name'"),
        ({"workloads": {"wmt": WMT | {"target_metric_name": "$x$"}}}, "is a word like"),
        ({"workloads": {"wmt": WMT | {"higher_is_better": "false"}}}, "must be true or false"),
        ({"workloads": {"wmt": WMT | {"validation_target_value": "30"}}}, "must be a number"),
        ({"workloads": {"wmt": WMT | {"validation_target_value": float("nan")}}}, "not nan"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause) as error:
        read(tmp_path, content)
    assert "targets.json" in str(error.value)
