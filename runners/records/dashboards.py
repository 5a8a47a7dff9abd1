"""TensorBoard and Weights & Biases. Both are fed only while the clock is stopped."""

import importlib.util
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import IO, Any

from timetrial.common.errors import UsageError, require
from timetrial.runners.base import console
from timetrial.runners.records.measurements import Row
from timetrial.runners.records.ownership import Claim

_WANDB_FINISH_SEC = 60


def has_tensorboard() -> bool:
    return importlib.util.find_spec("tensorboard") is not None


def preload() -> None:
    if has_tensorboard():
        importlib.import_module("tensorboard.summary.writer.record_writer")


def _scalars(row: Row) -> dict[str, float]:
    return {key: value for key, value in row.items() if isinstance(value, int | float)}


class TensorBoard:
    """One event file for each attempt. A bucket gets it when the attempt ends."""

    def __init__(self, claim: Claim, first_step: int, kept: Sequence[Row]) -> None:
        """`kept` are the rows from `first_step` on that a checkpoint holds."""
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder = claim.folder
        self._name = f"events.out.tfevents.{int(time.time())}.{claim.tag}"
        self._file: IO[bytes] = (
            open(self._folder.file(self._name), "wb")  # noqa: SIM115
            if self._folder.is_disk
            else tempfile.TemporaryFile()  # noqa: SIM115
        )
        self._records, self._event_type = RecordWriter(self._file), event_pb2.Event
        self._add(file_version="brain.Event:2")
        # Drops what an earlier attempt logged from this step on. The eval before a checkpoint and
        # the plug-in's first row after it have the same step, so the eval is written again.
        self._add(step=first_step, session_log={"status": event_pb2.SessionLog.START})
        self.write(kept)

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            scalars = _scalars(row)
            step = int(scalars.pop("global_step", 0))
            values = [{"tag": tag, "simple_value": float(value)} for tag, value in scalars.items()]
            self._add(step=step, summary={"value": values})
        self._file.flush()

    def close(self, still_owner: bool) -> None:
        with self._file:
            if still_owner and not self._folder.is_disk:
                self._file.seek(0)
                with self._folder.writing(self._name) as copy:
                    shutil.copyfileobj(self._file, copy)

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event_type(wall_time=time.time(), **fields).SerializeToString())


def check_wandb_login() -> None:
    """W&B would otherwise ask for a key on stdin."""
    wandb = require("wandb", extra="wandb")
    offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
    if not offline and not wandb.login(prompt=False, verify=False):
        raise UsageError("--use_wandb needs `wandb login`, WANDB_API_KEY or WANDB_MODE=offline.")


class WeightsAndBiases:
    """One W&B run for each attempt, grouped by experiment."""

    def __init__(self, claim: Claim, experiment: str, config: dict[str, Any]) -> None:
        wandb = require("wandb", extra="wandb")
        self._run = wandb.init(
            project=wandb.setup().settings.project or "timetrial",
            group=experiment,
            name=f"{experiment}/{claim.folder.name}",
            config=config,
            # Neither WANDB_RUN_ID nor a run that is open may take this trial's rows.
            id=secrets.token_hex(8),
            resume="never",
            reinit="default" if wandb.run is None else "create_new",
            dir=claim.folder.path if claim.folder.is_disk else None,
            # Its console capture and system monitor would run while the clock does.
            settings=wandb.Settings(
                console="off", x_disable_stats=True, quiet=True, finish_timeout=_WANDB_FINISH_SEC
            ),
        )
        self._run.define_metric("*", step_metric="global_step")

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log(_scalars(row))

    def finish(self, failed: bool) -> None:
        """On a thread, since W&B's own time limit is kept by a service that may be stuck too."""
        thread = threading.Thread(
            target=lambda: self._run.finish(exit_code=int(failed)), daemon=True
        )
        thread.start()
        thread.join(1.5 * _WANDB_FINISH_SEC)
        if thread.is_alive():
            console.warn("W&B didn't finish in time. `wandb sync` uploads the rest.")
