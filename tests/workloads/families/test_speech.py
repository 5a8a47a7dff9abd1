"""LibriSpeech's files, a user's recordings, the front end and the word error rate."""

import built_ins
import family_samples as samples
import jax
import numpy as np
import pytest
import soundfile
import torch
import trials
from models import KEY
from trials import SLOW_IN_JAX

from timetrial.common.errors import UsageError
from timetrial.datasets import speech, vocabularies
from timetrial.workloads import families
from timetrial.workloads.families.speech import features, metrics
from timetrial.workloads.families.speech import jax as in_jax
from timetrial.workloads.families.speech import pytorch as in_pytorch
from timetrial.workloads.jax.layers import Pass

VALUES = built_ins.values("librispeech_conformer")
SHAPE = families.built_in()["librispeech_conformer"].config


def front_end(framework, audio, lengths, trains):
    paddings = np.float32(np.arange(audio.shape[1]) >= np.array(lengths)[:, None])
    if framework == "jax":
        run = Pass(KEY if trains else None)
        return np.asarray(in_jax.front_end(run, SHAPE, jax.numpy.asarray(audio), paddings)[0])
    module = in_pytorch.FrontEnd(SHAPE).train(trains)
    return module(torch.tensor(np.float32(audio)), torch.tensor(paddings))[0].numpy()


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
def test_the_front_end_is_algoperfs(framework):
    z = np.random.RandomState(999).standard_normal((3, 16_000))
    audio = np.rint(2000 * z * (1.1 + np.sin(np.arange(16_000) / 500)))
    frames = front_end(framework, audio, VALUES["cases"]["small"]["audio_lengths"], trains=False)
    assert frames.shape == (3, 98, 80) and features.count_frames(320_000) == 1998
    for case in VALUES["log_mel"]:
        assert frames[case["row"], case["frame"], ::10] == pytest.approx(case["values"], abs=1e-4)
    masked = front_end(framework, audio, [16_000] * 3, trains=True) == 0
    assert masked.all(1).any() and masked.all(2).any() and 0.05 < masked.mean() < 0.7


def test_specaugment_places_its_masks_by_the_real_frames():
    draws = np.array([[[0.99, 0.5]], [[0.5, 0.999]]])
    (masked,) = features.masked(draws, 1, np.array([200]), np.arange(300), np.arange(80))
    assert np.flatnonzero(masked.all(1)).tolist() == list(range(96, 105))
    assert np.flatnonzero(masked.all(0)).tolist() == list(range(67, 80))


@pytest.mark.parametrize("case", VALUES["wer"])
def test_word_errors_are_counted_both_ways(case):
    pair = case["hypothesis"], case["reference"]
    assert metrics.count_errors([pair]) == (case["plain_errors"], case["plain_words"])
    assert metrics.count_errors([tuple(map(metrics.as_published, pair))]) == (
        case["errors"],
        case["words"],
    )


def librispeech(folder):
    model = vocabularies.train([word.upper() for word in samples.WORDS] * 9, 32)
    for subset, count in (
        ("train-clean-100", 9),
        ("train-other-500", 7),
        ("dev-clean", 13),
        ("test-clean", 3),
    ):
        samples.write(
            folder / f"{subset}.csv", ",id\n" + "".join(f"{n},1-2-{n:04}\n" for n in range(count))
        )
        (folder / subset).mkdir()
        for n in range(count):
            ids = vocabularies.load(model).encode(samples.WORDS[n % 6].upper(), add_eos=True)
            np.save(folder / subset / f"1-2-{n:04}_audio.npy", np.int64(32768 * samples.tone(n)))
            np.save(folder / subset / f"1-2-{n:04}_targets.npy", np.int32(ids))
    return model.tobytes()


def test_algoperfs_folder_runs_with_the_tokenizer_of_its_flag(lab, capsys):
    tokenizer = samples.write(lab.path / "elsewhere.vocab", librispeech(lab.path / "librispeech"))
    file = samples.workload(lab.path, "deepspeech", data=None)
    flags = {"workload": file, "data_dir": lab.path, "max_global_steps": 1}
    assert lab.run("pytorch", **flags) == 2
    assert "--librispeech_tokenizer_vocab_path names" in capsys.readouterr().err
    assert lab.run("pytorch", librispeech_tokenizer_vocab_path=tokenizer, **flags) == 0
    (row,) = trials.rows(lab.trial("pytorch"))
    assert float(row["test/ctc_loss"]) > 0 and row["test/num_examples"] == "3"
    # Each of the 13 references has one word, and two more that always match.
    errors, plain = 39 * float(row["validation/wer"]), 13 * float(row["validation/plain_wer"])
    assert errors == pytest.approx(round(errors)) and 0 < plain <= errors <= plain + 26

    (lab.path / "librispeech/dev-clean/1-2-0007_audio.npy").unlink()
    with pytest.raises(UsageError, match=r"lacks 1-2-0007_audio\.npy"):
        samples.opened(file, lab.path, librispeech_tokenizer_vocab_path=str(tokenizer))


def test_a_users_figures_have_no_quirk(tmp_path):
    opened = samples.opened(samples.workload(tmp_path, "conformer"))
    ids, tokens = opened.data.validation.read_fixed(range(4))["targets"]
    paths = np.stack((ids, ids, 0 * ids), axis=-1).reshape(4, -1).astype(int)
    paths[0] = 0
    scores = {"loss": 2.0 * tokens, "paths": paths, "ids": ids, "tokens": tokens}
    assert opened.metrics(scores) == {"ctc_loss": 2, "wer": 0.25, "loss": 2}


def test_an_error_rate_without_spaces_counts_characters(tmp_path):
    file = samples.workload(tmp_path, "conformer")
    texts = ("红绿蓝黑", "红绿蓝白")
    samples.tables(tmp_path / "own", "path,text", lambda n: f"sound/{n}.wav,{texts[n % 2]}")
    opened = samples.opened(file)
    ids, tokens = opened.data.validation.read_fixed(range(16))["targets"]
    paths = np.stack((ids, 0 * ids), axis=-1).reshape(16, -1).astype(int)[[0] * 16]
    scores = {"loss": tokens, "paths": paths, "ids": ids, "tokens": tokens}
    assert opened.metrics(scores)["wer"] == 1 / 8


def test_a_recording_in_no_table_is_named(tmp_path):
    file = samples.workload(tmp_path, "conformer")
    soundfile.write(tmp_path / "own/sound/forgotten.wav", samples.tone(0), 16_000)
    assert samples.opened(file).data.left_out == (
        "1 file or folder that is in no table: sound/forgotten.wav.",
    )


def test_any_rate_and_channels_become_mono_at_16_khz(tmp_path):
    wave = np.sin(2 * np.pi * 440 * np.arange(44_100) / 44_100)
    soundfile.write(tmp_path / "a.flac", np.stack((wave / 2, 0 * wave), axis=1), 44_100)
    expected = 8192 * np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)
    assert speech.read_sound(tmp_path / "a.flac")[99:-99] == pytest.approx(expected[99:-99], abs=20)


@pytest.mark.parametrize(
    ("sound", "text", "message"),
    [
        (None, "red", "line 66: there is no file"),
        (b"RIFF", "red", r"can't read .*odd\.wav as sound"),
        (np.zeros(9000), "red", "line 66 has 9,000 samples"),
        (np.zeros(900), "red green", "line 66: .* can't be aligned with its 2 frames"),
    ],
    ids=["missing", "corrupt", "long", "short"],
)
def test_a_bad_recording_is_named_before_training(tmp_path, sound, text, message):
    file, train = (
        samples.workload(tmp_path, "conformer", {"label_width": 16}),
        tmp_path / "own/train.csv",
    )
    train.write_text(f"{train.read_text()}odd.wav,{text}\n")
    if isinstance(sound, bytes):
        samples.write(tmp_path / "own/odd.wav", sound)
    elif sound is not None:
        soundfile.write(tmp_path / "own/odd.wav", sound, 16_000)
    with pytest.raises(UsageError, match=message):
        samples.opened(file)


def test_jax_keeps_tf32_out_of_the_ctc_loss():
    workload = built_ins.build("digits_conformer", "jax", precision="tf32")
    outputs = np.zeros((2, 20, 13), np.float32), np.zeros((2, 20), np.float32)
    program = str(jax.make_jaxpr(workload.loss_fn)(workload.abstract_batch(2)["targets"], outputs))
    assert program.count("precision=(Precision.HIGHEST") == program.count("dot_general") > 0
