import subprocess
import sys

import pytest

COLLECTING = """
import gc, sys, weakref
from timetrial.runners import dispatch

class Cycle:
    def __init__(self):
        self.me = self

before = weakref.ref(Cycle())
assert dispatch.main(["run", *sys.argv[1:]]) == 0
assert gc.isenabled() and before() is None
assert gc.get_freeze_count() > len(gc.get_objects())
"""


@pytest.mark.slow
def test_the_collector_skips_the_framework_and_still_runs_for_the_rest(lab):
    flags = lab.flags("pytorch", max_global_steps=1)
    ran = subprocess.run([sys.executable, "-c", COLLECTING, *flags], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
