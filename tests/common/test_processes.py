import multiprocessing
import os
import signal

import pytest

from timetrial.common import errors, processes


def test_a_function_runs_in_another_process():
    assert processes.call(os.getppid) == os.getpid()


def test_a_command_error_is_raised_in_the_parent():
    with pytest.raises(errors.UsageError, match="no_such_module is not installed"):
        processes.call(errors.check_installed, "no_such_module", "extra")


@pytest.mark.parametrize(
    ("function", "argument", "message", "status"),
    [
        (int, "x", "it ended with exit status 1", 1),
        (os._exit, 0, "it ended with exit status 0", 1),
        (signal.raise_signal, signal.SIGINT, "it ended with exit status 130", 130),
        (signal.raise_signal, signal.SIGKILL, "it was killed by SIGKILL", 137),
    ],
)
def test_a_child_that_gives_no_reply_has_failed(capfd, function, argument, message, status):
    with pytest.raises(processes.ChildFailed, match=message) as failure:
        processes.call(function, argument, name="it")
    assert failure.value.exit_status == status
    assert ("Traceback" in capfd.readouterr().err) == (function is int)


def test_a_grandchilds_failure_reaches_the_top():
    with pytest.raises(processes.ChildFailed, match="exit status 3"):
        processes.call(processes.call, os._exit, 3)


def test_a_child_is_killed_when_the_wait_for_it_fails():
    def give_up(connection):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        processes.call(signal.pause, wait=give_up)
    assert not multiprocessing.active_children()


def test_a_signal_without_a_name_is_described_by_its_number():
    assert processes.describe(-40) == "was killed by signal 40"
