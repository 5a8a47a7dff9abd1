"""When the cache is trusted, made again, kept and removed."""

import errno
import fcntl
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from timetrial.common.errors import UsageError
from timetrial.datasets import conversions, locks


class Table:
    """A source of digits, and how often it has been converted."""

    def __init__(self, path):
        self.path, self.conversions = path, 0
        self.home = conversions.place("digits", path, (path.name, ()))
        path.write_text("123" * 100)

    def convert(self):
        self.conversions += 1
        return {"digits": np.array([*map(int, self.path.read_text())]), "other": np.arange(3)}

    def opened(self):
        return conversions.arrays("digits", [self.path], self.convert)["digits"]


@pytest.fixture(params=["small", "large", "without locks"])
def table(request, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setenv("TIMETRIAL_CACHE_DIR", str(tmp_path / "cache"))
    if request.param == "large":
        monkeypatch.setattr(conversions, "_MOST_HASHED_BYTES", 0)
    if request.param == "without locks":
        monkeypatch.setattr(fcntl, "flock", refuse)
    return Table(tmp_path / "train.csv")


def edit_unseen(path):
    """The last byte changes, and neither the size nor the time of modification."""
    before = path.stat()
    time.sleep(0.02)  # The file system's clock has ticks.
    path.write_bytes(path.read_bytes()[:-1] + b"7")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: os.truncate(file, 200),
        lambda file: file.unlink(),
        lambda file: file.with_name("other.npy").replace(file),
        lambda file: file.with_name(".sealed").write_bytes(b"\xff"),
        edit_unseen,
    ],
    ids=["cut short", "missing", "replaced", "unsealed", "overwritten"],
)
def test_a_damaged_cache_is_made_again(table, harm):
    table.opened()
    harm(next(table.home.glob("*/digits.npy")))
    assert table.opened().tolist() == table.opened().tolist() == [1, 2, 3] * 100
    assert (table.conversions, len(os.listdir(table.home))) == (2, 1)


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(table):
    assert table.opened()[-1] == 3
    edit_unseen(table.path)
    assert table.opened()[-1] == 7


def test_a_version_stays_until_its_last_reader_has_gone(table):
    part = table.opened()[:3]
    (first,) = table.home.iterdir()
    for text in "456":
        table.path.write_text(text * int(text))
        assert table.opened()[0] == int(text)
    assert np.load(first / "digits.npy")[:3].tolist() == part.tolist() == [1, 2, 3]
    assert len(os.listdir(table.home)) == 2
    del part
    table.opened()
    assert not first.exists() and table.conversions == 4


def test_a_killed_reader_holds_nothing_and_another_machines_for_a_time(table, monkeypatch):
    table.opened()
    (first,) = table.home.iterdir()
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    for machine in (locks._machine(), "elsewhere"):
        (first / f".use-{machine}-{ended.pid}-0").touch()
    table.path.write_text("9")
    table.opened()
    assert [claim.name for claim in first.glob(".use-*")] == [f".use-elsewhere-{ended.pid}-0"]
    monkeypatch.setattr(locks, "USE_SEC", 0)
    table.opened()
    assert not first.exists()


def test_what_has_not_been_opened_for_months_goes_when_other_data_comes(table):
    recent, held = (Table(table.path.with_name(name)) for name in ("recent", "held"))
    _, _, in_use = table.opened().sum(), recent.opened().sum(), held.opened()
    for folder in (*table.home.iterdir(), *held.home.iterdir()):
        os.utime(folder, (0, 0))
    Table(table.path.with_name("new")).opened()
    assert [len(os.listdir(each.home)) for each in (table, recent, held)] == [0, 1, 1]
    assert in_use[0] == 1


def test_a_source_that_changes_while_it_is_read_leaves_nothing(table):
    def convert():
        table.path.write_text("4")
        return table.convert()

    with pytest.raises(UsageError, match="changed while it was being read"):
        conversions.arrays("digits", [table.path], convert)
    assert not os.listdir(table.home)
