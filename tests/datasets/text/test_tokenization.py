import json

import data_samples as samples
import numpy as np
import pytest

from timetrial.common.errors import UsageError
from timetrial.datasets.text import tokenization

tokenizers = pytest.importorskip("tokenizers")


def saved(folder, definition):
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return str(folder / "tokenizer.json")


def word_level(words, added=()):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {word: index for index, word in enumerate(words)}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **flags} for token in added
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }


def test_gpt2_gives_its_known_ids(monkeypatch):
    samples.gpt2_file()
    tokenizer = tokenization.load("GPT2")
    assert (tokenizer.name, tokenizer.vocab_size, tokenizer.separator) == ("gpt2", 50257, 50256)
    encoded = tokenizer.encode(["Hello world", "a<|endoftext|>\n"])
    ids = [np.frombuffer(tokens, "<u2").tolist() for tokens in encoded]
    assert ids == [[15496, 995, 50256], [64, 50256, 198, 50256]]


def test_gpt2_is_known_by_its_hub_name_and_when_saved_again(tmp_path):
    tokenizers.Tokenizer.from_file(str(samples.gpt2_file())).save(str(tmp_path / "tokenizer.json"))
    assert tokenization.load("openai-community/gpt2").name == "gpt2"
    assert tokenization.load(str(tmp_path)).name == "gpt2"


@pytest.mark.parametrize("change", ["prefix space", "one merge fewer"])
def test_a_near_copy_is_not_gpt2(tmp_path, change):
    definition = json.loads(samples.gpt2_file().read_bytes())
    if change == "prefix space":
        definition["pre_tokenizer"]["add_prefix_space"] = True
    else:
        definition["model"]["merges"].pop()
    path = saved(tmp_path, definition)
    assert tokenization.load(path).name == path


def test_saved_truncation_padding_and_dropout_are_turned_off(tmp_path):
    definition = json.loads(samples.gpt2_file().read_bytes())
    definition["model"]["dropout"] = 0.9
    definition["truncation"] = {"max_length": 1, "strategy": "LongestFirst", "stride": 0}
    definition["padding"] = {
        "strategy": {"Fixed": 8},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "!",
    }
    (tokens,) = tokenization.load(saved(tmp_path, definition)).encode(["Hello world"])
    assert np.frombuffer(tokens, "<u2").tolist() == [15496, 995, 50256]


def test_the_separator_is_the_end_token(tmp_path):
    tokenizer = tokenization.load(saved(tmp_path, word_level(["?", "</s>", "a"], ["</s>"])))
    assert (tokenizer.vocab_size, tokenizer.encode(["a b"])) == (3, [bytes([2, 0, 1])])


@pytest.mark.parametrize("size", [255, 256, 65_535, 65_536])
def test_without_an_end_token_the_vocabulary_grows_and_no_id_wraps(tmp_path, size):
    path = saved(tmp_path, word_level([*map(str, range(size - 1)), "?"]))
    documents = [f"{index} unknown" for index in range(60)]
    source = samples.write_json_lines(tmp_path / "a.jsonl", documents)
    data = samples.run_prepare(source, tmp_path / "data", tokenizer=path)
    train, _ = samples.expected_split(documents)
    assert (data.tokenizer, data.vocab_size) == (path, size + 1)
    expected = [token for text in train for token in (int(text.split()[0]), size - 1, size)]
    assert samples.all_tokens(data.train) == expected


def test_a_tokenizer_that_fails_is_a_message(tmp_path):
    with pytest.raises(UsageError, match=r"tokenizer\.json"):
        tokenization.load(saved(tmp_path, word_level(["a"]))).encode(["b"])
