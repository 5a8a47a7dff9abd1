"""The AdamW baseline, which kills its process if TIMETRIAL_KILL_AFTER is a checkpoint's pattern."""

import glob
import os
import runpy
import signal
import time
from typing import Any

from timetrial.runners.plugins import plugin_source

KILLED_IN_STEP = 7
_WAIT_SEC = 30

_adamw = runpy.run_path(str(plugin_source.locate("adamw", os.environ["TIMETRIAL_FRAMEWORK"])))
get_batch_size, data_selection = _adamw["get_batch_size"], _adamw["data_selection"]
init_optimizer_state = _adamw["init_optimizer_state"]


def update_params(global_step: int, **arguments: Any) -> Any:
    if global_step == KILLED_IN_STEP and (pattern := os.environ.get("TIMETRIAL_KILL_AFTER")):
        deadline = time.monotonic() + _WAIT_SEC
        while not glob.glob(pattern) and time.monotonic() < deadline:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    return _adamw["update_params"](global_step=global_step, **arguments)
