import json

import pytest

from timetrial.common.errors import UsageError
from timetrial.scoring.targets import Target, TargetsFile, read_targets

WMT = {"target_metric_name": "bleu", "validation_target_value": 30.5, "step_hint": 10}
GOOD = {"_comment": "", "base_workloads": ["wmt"], "workloads": {"wmt": WMT}}


def read(folder, content):
    content = content if isinstance(content, str) else json.dumps(content)
    (folder / "targets.json").write_bytes(content.encode())
    return read_targets(str(folder / "targets.json"))


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    content = "\ufeff" + json.dumps(GOOD, indent=1).replace("\n", "\r\n").replace("bleu", "BLEU")
    assert read(tmp_path, content) == TargetsFile({"wmt": Target("bleu", 30.5)}, ("wmt",))


def test_the_metric_sets_the_direction():
    assert [Target("bleu", 30).shortfall(value) for value in (29, 30, 31)] == [1, 0, -1]
    assert [Target("wer", 30).shortfall(value) for value in (29, 30, 31)] == [-1, 0, 1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"workloads": {}, "workloads": {}}', "'workloads' appears twice"),
        ({}, "'workloads' must map"),
        (GOOD | {"base_workload": []}, "Did you mean 'base_workloads'"),
        (GOOD | {"base_workloads": ["wnt"]}, "Did you mean 'wmt'"),
        (GOOD | {"base_workloads": []}, "must be a list of names"),
        (GOOD | {"held_out_workloads": ["wmt"]}, "held-out"),
        ({"workloads": {"wmt": 30}}, "needs a 'target_metric_name'"),
        ({"workloads": {"wmt": WMT | {"target_metric_name": "blue"}}}, "Did you mean 'bleu'"),
        ({"workloads": {"wmt": WMT | {"validation_target_value": "30"}}}, "must be a number"),
        ({"workloads": {"wmt": WMT | {"validation_target_value": float("nan")}}}, "not nan"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause) as error:
        read(tmp_path, content)
    assert "targets.json" in str(error.value)
