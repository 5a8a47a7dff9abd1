"""The engine and the harness under the real LoadGen, with a stand-in for the model."""

import dataclasses
import multiprocessing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from infer_stand_ins import EASY_LOAD, LENGTHS, POOL, Counter, counter_logits, serve, settings

from timetrial.benchmarks.infer import accuracy, loadgen, measurement, report, supervisor
from timetrial.benchmarks.infer.engine import Engine, Lengths
from timetrial.benchmarks.infer.settings import Load, defaults_for
from timetrial.common.errors import CommandError
from timetrial.workloads.families.lm.workload import FINEWEBEDU_LM, SOTU_LM


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns LoadGen's logs and why the test failed."""
    monkeypatch.setattr(loadgen, "_RATE_PROBE_SEC", 0.02)

    def run(scenario, load=None, step_sec=0.002):
        chosen, pulse = settings(scenario, load), supervisor.Pulse()
        logs = measurement.timed_test(pulse, Counter(step_sec), LENGTHS, chosen, POOL, tmp_path)
        judged = accuracy.judge(logs, POOL, LENGTHS.reply, "fp32", counter_logits)
        return logs, " ".join(report.failures(logs, judged))

    return run


@given(st.integers(4, 40), st.integers(1, 20), st.booleans(), st.data())
def test_the_engine_answers_each_prompt_in_shapes_that_were_warmed_up(context, slots, full, data):
    lengths, decoder = Lengths.of(context), Counter()
    sizes = data.draw(st.lists(st.integers(1, lengths.longest_prompt), max_size=30))
    engine = Engine(decoder, lengths, slots, full)
    engine.warm_up()
    warmed = set(decoder.shapes)
    replies = engine.generate([np.full(size, 100 * n) for n, size in enumerate(sizes)])
    expected = 100 * np.arange(len(sizes))[:, None] + np.arange(1, lengths.reply + 1)
    np.testing.assert_array_equal(replies, expected)
    assert decoder.shapes == warmed


def test_a_slow_model_fails_interactives_limits_and_passes_easier_ones(run):
    limits = defaults_for(SOTU_LM).loads["interactive"]
    step_sec = 1.5 * limits.tpot_limit_ms / 1000
    logs, failures = run("interactive", dataclasses.replace(limits, target_qps=1000), step_sec)
    assert logs.verdict == "INVALID"
    assert "TPOT" in logs.reason
    assert logs.reason in failures
    assert logs.metrics["tpot_p50_ms"] > limits.tpot_limit_ms

    logs, failures = run("server", EASY_LOAD, step_sec)
    assert (logs.verdict, logs.reason, failures) == ("VALID", None, "")
    assert logs.samples >= loadgen.MIN_SERVER_QUERIES


@pytest.mark.parametrize("task", [SOTU_LM, FINEWEBEDU_LM])
def test_interactive_is_tighter_than_server_and_a_custom_model_gets_the_nearest(task):
    defaults = defaults_for(task)
    assert defaults.loads["interactive"].ttft_limit_ms < defaults.loads["server"].ttft_limit_ms
    assert defaults.loads["interactive"].tpot_limit_ms < defaults.loads["server"].tpot_limit_ms
    assert defaults_for(task.with_config(layers=6)) == defaults


def test_an_overloaded_server_is_cut_short(run, capsys):
    logs, failures = run("server", Load(200_000, 0.001, 1000), step_sec=0.01)
    assert "Too many outstanding queries" in failures
    assert logs.samples < 200_000 * 0.05
    assert "fall behind" in capsys.readouterr().err


def test_offline_is_repeated_when_the_rate_was_underestimated(run, monkeypatch):
    monkeypatch.setattr(loadgen, "samples_per_sec", lambda engine, pool: 1.0)
    logs, failures = run("offline")
    assert failures == ""
    assert logs.samples / logs.metrics["samples_per_sec"] >= 0.05


def test_an_audit_file_in_the_working_folder_is_ignored(run, tmp_path, monkeypatch):
    (tmp_path / "audit.config").write_text("*.*.mode = 1\n")
    monkeypatch.chdir(tmp_path)
    assert run("offline")[1] == ""


def test_a_reason_is_given_when_only_early_stopping_fails(run, monkeypatch):
    monkeypatch.setattr(loadgen, "MIN_SERVER_QUERIES", 10)
    logs, _ = run("server", dataclasses.replace(EASY_LOAD, target_qps=1000))
    assert logs.verdict == "INVALID"
    assert "Would need to run at least" in logs.reason


def tamper(monkeypatch, first=None, whole=None):
    """Changes the tokens on their way to LoadGen."""
    send = loadgen._send

    def tampered(complete, ids, tokens):
        change = first if tokens.shape[1] == 1 else whole
        return send(complete, ids, change(tokens) if change else tokens)

    monkeypatch.setattr(loadgen, "_send", tampered)


def test_a_false_first_token_fails(run, monkeypatch):
    tamper(monkeypatch, first=np.zeros_like)
    logs, failures = run("server", EASY_LOAD)
    assert logs.verdict == "VALID"
    assert failures == "a first token reported to LoadGen is not the start of its reply."


def test_wrong_tokens_fail(run, monkeypatch):
    tamper(monkeypatch, whole=lambda replies: replies[:, ::-1])
    assert "0.000% of the tokens agree" in run("offline")[1]


def test_one_inflated_token_count_fails_though_that_reply_is_not_logged(run, monkeypatch):
    response, extra = loadgen.lg.QuerySampleResponse, [1]

    def inflated(id_, data, size, count):
        return response(id_, data, size, count + (extra.pop() if extra and count > 1 else 0))

    monkeypatch.setattr(loadgen.lg, "QuerySampleResponse", inflated)
    monkeypatch.setattr(accuracy, "_MOST_REPLIES", 10)
    logs, failures = run("server", EASY_LOAD)
    assert {reply.token_count for reply in logs.replies} == {LENGTHS.reply}
    assert failures == "the token counts reported to LoadGen are not the replies' lengths."


def test_an_error_fails_a_test_that_loadgen_calls_valid(run, monkeypatch):
    tamper(monkeypatch, whole=lambda replies: replies[:, :1])
    logs, failures = run("server", EASY_LOAD)
    assert logs.verdict == "VALID"
    assert "Number of tokens need to be greater than 1" in failures


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("error", r"failed during the timed test.* RuntimeError: the device fell off the bus$"),
        ("killed", "killed by SIGKILL during the timed test.*lower --batch_size"),
        ("unanswered", "during the timed test, with 1 of 459 samples unanswered"),
    ],
)
def test_a_fault_in_the_test_ends_in_a_message(tmp_path, monkeypatch, fault, message):
    wait = supervisor._wait

    def impatient_once_stuck(connection, pulse, stall_limit_sec):
        """However slow the machine, the child gets as far as the fault."""
        while not connection.poll(0.1) and "with 1 of 459" not in pulse.status:
            pass
        wait(connection, pulse, 1.0)

    monkeypatch.setattr(supervisor, "_wait", impatient_once_stuck)
    log = tmp_path / "error.txt"
    with pytest.raises(CommandError, match=message):
        supervisor.call(serve, tmp_path, fault, stall_limit_sec=600, error_log=log)
    assert log.exists() == (fault == "error")
    assert not multiprocessing.active_children()
