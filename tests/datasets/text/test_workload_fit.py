"""What a run checks of its data before it trains."""

import dataclasses

import data_samples as samples
import pytest

from timetrial.common.errors import UsageError
from timetrial.workloads.families.lm.workload import FINEWEBEDU_LM, SOTU_LM, is_standard


@pytest.fixture
def data(tmp_path):
    source = samples.write_json_lines(tmp_path / "a.jsonl", samples.texts())
    return samples.run_prepare(source, tmp_path / "data")


def test_another_tokenizer_is_refused(data):
    with pytest.raises(UsageError, match=r"tokenizer bytes.* needs gpt2"):
        FINEWEBEDU_LM.open(data.location)


def test_too_little_data_is_refused(data):
    with pytest.raises(UsageError, match=r"too small: \d+ validation windows"):
        SOTU_LM.open(data.location)


@pytest.mark.parametrize(
    ("source", "complete", "standard"),
    [
        ("finewebedu", True, True),
        ("algoperf", True, True),
        ("finewebedu", False, False),
        ("algoperf", False, False),
        ("files", True, False),
        ("tfds", True, False),
    ],
)
def test_only_the_full_data_is_standard(data, source, complete, standard):
    data = dataclasses.replace(data, source=source, complete=complete)
    assert is_standard(FINEWEBEDU_LM, data) == standard
