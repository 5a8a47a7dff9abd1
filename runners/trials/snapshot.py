"""Everything that a rank needs to continue a trial, to and from a checkpoint's files."""

import dataclasses
import json
import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from timetrial.common import python_source
from timetrial.runners.backends.interface import Backend
from timetrial.runners.base.progress import Progress
from timetrial.runners.checkpoints import introspection, names
from timetrial.runners.checkpoints.codec import Codec
from timetrial.runners.checkpoints.decoding import Decoder, with_origins
from timetrial.runners.checkpoints.encoding import Encoder
from timetrial.runners.checkpoints.origins import Origins
from timetrial.runners.plugins.algorithm import Algorithm
from timetrial.runners.plugins.plugin_files import Sources

_RUNNER_FILE = "runner.json"
_STATE_FILE = "state.json"


@dataclasses.dataclass
class RunnerState:
    progress: Progress
    time_buckets_sec: dict[str, float]
    #: The log segments so far, as a count for each attempt's tag.
    segments: dict[str, int]
    #: What the training so far ran on, as `resuming.conditions` gives it.
    conditions: dict[str, Any]
    #: The size of each log segment, by its name.
    segment_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    #: After a restore: the parts of the state that didn't come back as they were.
    lost: list[str] = dataclasses.field(default_factory=list)


def read_runner_state(files: dict[str, bytes]) -> RunnerState:
    saved = json.loads(files[_RUNNER_FILE])
    progress = Progress(**saved["progress"])
    for row in progress.evals:
        row |= {key: float(value) for key, value in row.items() if isinstance(value, str)}
    sizes = saved.get("segment_bytes", {})
    buckets, conditions = saved["time_buckets_sec"], saved["conditions"]
    return RunnerState(progress, buckets, saved["segments"], conditions, sizes)


class Snapshots:
    """Make it before the first step, while the plug-in's state is as it was initialised."""

    def __init__(self, algorithm: Algorithm, backend: Backend, sources: Sources) -> None:
        self._algorithm, self._checksum = algorithm, backend.checksum
        self._new_codec = backend.codecs(algorithm.params)
        codec = self._new_codec()
        self._origins = Origins(self._state(), codec, self._known(codec), algorithm.plugin.files)
        self._modules = ModuleState(sources, codec)

    @property
    def origins(self) -> Origins:
        return self._origins

    def capture(self, runner: RunnerState) -> dict[str, bytes]:
        """Raises Unsavable."""
        codec = self._new_codec()
        state = self._state() | {
            "python_rng": random.getstate(),
            "numpy_rng": np.random.get_state(legacy=False),
            "framework": codec.begin_save(self._algorithm.params),
        }
        if (own := self._algorithm.unshared_params()) is not None:
            state["unshared_params"] = own
        encoder = Encoder(codec, self._origins, self._known(codec))
        tree = {name: encoder.encode(value, name) for name, value in state.items()}
        self._origins.keep_only(encoder.seen)
        saved: dict[str, Any] = dataclasses.asdict(runner) | {
            "weights": self._checksum(self._algorithm.params),
            "outline": self._origins.outline,
            "initial": self._origins.initial,
            "globals": self._modules.changed(codec),
            "lost": ["the id() of an object"] * encoder.has_stale_addresses(),
        }
        if scale := self._algorithm.workload.loss_scale:
            saved["loss_scale"] = scale.state()
        # Strict JSON has no NaN, and a diverged eval must come back as it was.
        for row in saved["progress"]["evals"]:
            row |= {key: str(value) for key, value in row.items() if not math.isfinite(value)}
        return codec.end_save() | {_STATE_FILE: _to_json(tree), _RUNNER_FILE: _to_json(saved)}

    def misfit(self, files: dict[str, bytes]) -> str | None:
        """How the initial state differs from that of the plug-in that wrote the checkpoint."""
        before, now = json.loads(files[_RUNNER_FILE]).get("outline"), self._origins.outline
        if before is None:  # The first release noted only the classes of the objects that lasted.
            nodes = with_origins(json.loads(files[_STATE_FILE]))
            before = {n["origin"]: names.short(n["type"]) for n in nodes if n["kind"] == "object"}
        for path, what in before.items():
            if now.get(path) != what and ".cell_contents" not in path:
                return f"{path} was {what}, and is now {now.get(path, 'missing')}"
        return None

    def restore(self, files: dict[str, bytes]) -> RunnerState:
        algorithm, runner = self._algorithm, read_runner_state(files)
        progress, saved = runner.progress, json.loads(files[_RUNNER_FILE])
        algorithm.eval_results[:] = [(row["global_step"], dict(row)) for row in progress.evals]
        algorithm.queue.seek(progress.batches_drawn)
        algorithm.queue.wait_sec = progress.data_wait_sec
        if scale := algorithm.workload.loss_scale:
            scale.restore(saved["loss_scale"])

        # What the checkpoint replaces goes first, or a device would have to hold both at once.
        tree = json.loads(files[_STATE_FILE])
        self._origins.keep_only({id(self._origins.at(n["origin"])) for n in with_origins(tree)})
        algorithm.held_params = algorithm.optimizer_state = algorithm.model_state = None

        codec = self._new_codec()
        codec.begin_load(files)
        decoder = Decoder(codec, self._origins, self._known(codec))
        state = decoder.restore(tree)
        self._origins.keep_only({id(value) for value in decoder.by_id.values()})
        algorithm.optimizer_state = state["optimizer_state"]
        algorithm.model_state = state["model_state"]
        algorithm.restore_params(codec.end_load(state["framework"]), state.get("unshared_params"))
        random.setstate(state["python_rng"])
        np.random.set_state(state["numpy_rng"])
        runner.lost = [*saved.get("lost", ()), *decoder.lost]
        runner.lost += self._modules.lost(saved.get("globals", {}), codec)
        if saved.get("weights") not in (None, self._checksum(algorithm.params)):
            runner.lost.append("the weights, which a load_state_dict changed")
        return runner

    def _state(self) -> dict[str, Any]:
        algorithm = self._algorithm
        return {"optimizer_state": algorithm.optimizer_state, "model_state": algorithm.model_state}

    def _known(self, codec: Codec) -> dict[str, Any]:
        """What the state may refer to, and a new process has without a checkpoint."""
        algorithm = self._algorithm
        return codec.known() | {
            "workload": algorithm.workload,
            "metrics_logger": algorithm.workload.metrics_logger,
            "input_queue": algorithm.queue,
            "hyperparameters": algorithm.hyperparameters,
            "eval_results": algorithm.eval_results,
        }


def _to_json(value: Any) -> bytes:
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()


class ModuleState:
    """Notices state that a plug-in keeps in its modules' globals, which no checkpoint holds."""

    def __init__(self, sources: Sources, codec: Codec) -> None:
        self._sources = sources
        self._initial = self._digests(codec)

    def changed(self, codec: Codec) -> dict[str, str]:
        """A digest of each global whose data training has changed."""
        nothing = introspection.digest(None, codec)
        now, known = self._digests(codec), {name.partition(":")[0] for name in self._initial}
        # A module that was imported since is as a new process will import it.
        self._initial |= {name: now[name] for name in now if name.partition(":")[0] not in known}
        return {name: now[name] for name in now if now[name] != self._initial.get(name, nothing)}

    def lost(self, saved: Mapping[str, str], codec: Codec) -> list[str]:
        """Those of `changed` that restoring didn't bring back, as through a load_state_dict."""
        now = self._digests(codec) if saved else {}
        return [
            f"the global {name.partition(':')[2]} of {name.partition(':')[0]}"
            for name in saved
            if now.get(name) != saved[name]
        ]

    def _digests(self, codec: Codec) -> dict[str, str]:
        modules, digests = self._sources.modules(), {}
        own = {module.__name__ for module in modules.values()}
        for file, module in modules.items():
            imported = python_source.names_bound_by_imports(self._sources.contents[file])
            for name, value in list(vars(module).items()):
                if not name.startswith("__") and name not in imported:
                    digests[f"{file}:{name}"] = introspection.digest(value, codec, own)
        return digests
