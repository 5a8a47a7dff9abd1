import signal

import pytest

from timetrial.benchmarks.bench import exit_status, worker
from timetrial.common.errors import UsageError


@pytest.fixture
def log(tmp_path):
    """What a log says must not count where there is a note."""
    (tmp_path / "log").write_text("MemoryError: only a library's chatter\n")
    return tmp_path / "log"


def fail(folder, error):
    with pytest.raises(type(error)), exit_status.noted(folder):
        raise error


def test_the_worker_notes_its_error(tmp_path, log):
    with pytest.raises(FileNotFoundError):
        worker.main([str(tmp_path)])
    status, reason = exit_status.diagnose(1, tmp_path, log)
    assert (status, reason.partition(":")[0]) == ("failed", "FileNotFoundError")


def test_the_rank_that_failed_first_gives_the_reason(tmp_path, log, monkeypatch):
    for rank, error in (("1", UsageError("no such kernel\nmore")), ("0", OSError("peer left"))):
        monkeypatch.setenv("RANK", rank)
        fail(tmp_path, error)
    assert exit_status.diagnose(1, tmp_path, log) == ("failed", "no such kernel")


def test_a_lack_of_memory_counts_behind_another_error(tmp_path, log):
    error = RuntimeError("the compiler failed")
    error.__context__ = MemoryError()
    fail(tmp_path, error)
    assert exit_status.diagnose(1, tmp_path, log)[0] == "out_of_memory"


def test_a_crash_after_the_work_is_a_failure(tmp_path, log):
    with exit_status.noted(tmp_path):
        pass
    assert exit_status.diagnose(-signal.SIGSEGV, tmp_path, log) == (
        "failed",
        "it was killed by SIGSEGV",
    )
