"""The check of one case: a compiled step, evals and a resume, against the CPU's values."""

import dataclasses
import json
import os
import shutil
import threading

from timetrial.benchmarks.gpu_check import comparison
from timetrial.benchmarks.gpu_check.bed import ON_THE_CPU, SHARING, Bed
from timetrial.benchmarks.gpu_check.cases import Case
from timetrial.benchmarks.gpu_check.verdict import Outcome


class Training:
    """Call it from any thread. Cases that have one reference share its run."""

    def __init__(self) -> None:
        self._locks: dict[Case, threading.Lock] = {}
        self._failures: dict[Case, str | None] = {}

    def check(self, bed: Bed, case: Case) -> Outcome:
        folder, reference = bed.scratch / case.name, case.reference
        if failure := _train(bed, case):
            return Outcome("failed", failure)
        if reference and (failure := self._train_once(bed, reference)):
            return Outcome("failed", f"the CPU's reference failed: {failure}")
        shutil.copy(
            folder / "unbroken" / "result.json", bed.folder / "trials" / f"{case.name}.json"
        )
        on_the_cpu = bed.scratch / reference.name if reference else None
        found = comparison.judge(case, folder, on_the_cpu, bed.platform)
        result = comparison.result(folder / "unbroken")
        precision = result["provenance"]["precision"]
        facts = [f"{name} {distance:.0e}" for name, distance in found.distances.items()]
        facts += filter(None, [f"{precision['share_in_mode']:.0%}", precision["attention_kernel"]])
        left_out = [f"the metric, for lack of {name}" for name in result["missing_for_metrics"]]
        shutil.rmtree(folder)
        detail = "; ".join([*found.faults, ", ".join(facts)])
        return Outcome("failed" if found.faults else "passed", detail, tuple(left_out))

    def _train_once(self, bed: Bed, reference: Case) -> str | None:
        with self._locks.setdefault(reference, threading.Lock()):
            if reference not in self._failures:
                self._failures[reference] = _train(bed, reference)
            return self._failures[reference]


def _train(bed: Bed, case: Case) -> str | None:
    """On one device, since batch statistics, mixup and padding depend on their number."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    env = SHARING | {
        "CUDA_VISIBLE_DEVICES": first_gpu,
        "JAX_NUM_CPU_DEVICES": "1",
        # So that a resume, which starts as a new process would, needn't compile it all again.
        "TORCHINDUCTOR_CACHE_DIR": str(bed.scratch / "inductor"),
        "JAX_COMPILATION_CACHE_DIR": str(bed.scratch / case.name / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    env |= ON_THE_CPU if case.is_reference else {}
    shutil.rmtree(bed.scratch / case.name, ignore_errors=True)  # An earlier part's, cut short.
    arguments = (json.dumps(dataclasses.asdict(case)), bed.scratch / case.name)
    return bed.run(f"trials/{case.name}", f"{__package__}.worker", *arguments, **env)
