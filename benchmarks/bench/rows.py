"""One row of the table: a case in one environment, its samples, and the record that they make."""

import dataclasses
import os
import re
import statistics
from collections.abc import Mapping
from typing import Any

from timetrial.benchmarks import result_files
from timetrial.benchmarks.bench.launching import Measurement, Outcome
from timetrial.common.storage import Folder
from timetrial.runners.trials import provenance

CONTENDERS = ("ours", "plain", "peer", "empty")
_MEDIANS = (
    *("tokens_per_sec", "step_sec", "eval_tokens_per_sec", "data_wait_share"),
    *("first_tenth_step_sec", "last_tenth_step_sec", "data_step_sec"),
)
# Those that change the speed. The provenance block has the ones that change the precision.
_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY"),
    *("LD_PRELOAD", "THP_MEM_ALLOC_ENABLE", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("TORCHINDUCTOR_MAX_AUTOTUNE", "TORCH_COMPILE_DISABLE", "LIBTPU_INIT_ARGS"),
)


@dataclasses.dataclass(frozen=True)
class Case:
    framework: str
    precision: str
    contender: str

    def __str__(self) -> str:
        return f"{self.framework} {self.precision} {self.contender}"

    @property
    def evaluates(self) -> bool:
        """An eval is one more compilation, which the peer and plain bf16 are spared."""
        return self.contender == "ours" or (self.contender == "plain" and self.precision != "bf16")

    @property
    def urgency(self) -> int:
        """Sorts the headline's rows first, so that a time limit costs the least important ones."""
        if self.precision == "bf16":
            return 0 if self.contender == "ours" else 1
        return {"plain": 0, "ours": 2}.get(self.contender, 3)


def _tpu(bf16: float) -> dict[str, float]:
    return {"bf16": bf16, "bf16x3": bf16 / 3, "bf16x6": bf16 / 6}


# The makers' dense TFLOP/s by realisation. A name must match whole, since a MIG slice and the
# PCIe and NVL cards have lower peaks than the cards that they are named after.
_PEAK_TFLOPS: dict[str, dict[str, float]] = {
    r"(NVIDIA )?A100[- ](SXM4-\d+GB|PCIE-\d+GB|\d+GB PCIe)": {
        "bf16": 312,
        "fp16": 312,
        "tf32": 156,
        "ieee_fp32": 19.5,
    },
    r"NVIDIA (H100 80GB HBM3|H200)": {"bf16": 989, "fp16": 989, "tf32": 494, "ieee_fp32": 67},
    r"TPU v5( lite|e)": _tpu(197),
    r"TPU v6( lite|e)": _tpu(918),
}


def mfu(flops_per_sec: float, devices: Mapping[str, Any], realisation: str) -> float | None:
    """Model FLOPs utilisation, as the PaLM paper counts it. None if the peak is not known."""
    for pattern, peaks in _PEAK_TFLOPS.items():
        if re.fullmatch(pattern, devices["kind"]) and realisation in peaks:
            peak = peaks[realisation] * 1e12 * devices["count"]
            return flops_per_sec / peak
    return None


@dataclasses.dataclass
class Row:
    case: Case
    measurement: Measurement
    python: str
    platform: str
    folder: Folder
    #: Names this call of `bench`. The samples of one round of one call were taken back to back.
    call: str
    #: ok, failed, out_of_memory, skipped, or out_of_time until there is a sample.
    status: str = "out_of_time"
    reason: str | None = "the time limit came first"
    samples: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    fingerprint: dict[str, Any] | None = None
    provenance: dict[str, Any] | None = None
    #: Whether any process failed, be it only after its training steps.
    has_failed: bool = False

    @property
    def name(self) -> str:
        return "_".join((self.measurement.task.name, *dataclasses.astuple(self.case), self.call))

    @property
    def can_run(self) -> bool:
        return self.status != "skipped" and not self.has_failed

    def add(self, outcome: Outcome, round_number: int, cold: bool) -> None:
        if outcome.sample is not None:
            sample = dict(outcome.sample)
            self.provenance = sample.pop("provenance")
            self.fingerprint = sample.pop("fingerprint", self.fingerprint)
            self.samples.append({"round": round_number, "cold": cold, **sample})
        self.has_failed = outcome.status in ("failed", "out_of_memory")
        if not self.samples or (self.has_failed and outcome.sample is None):
            self.status, self.reason = outcome.status, outcome.reason
        elif self.has_failed:
            self.status, self.reason = "ok", f"after the timed steps: {outcome.reason}"
        else:
            self.status, self.reason = "ok", None

    def record(self) -> dict[str, Any]:
        measurement = self.measurement
        block = self.provenance or provenance.of_machine()
        dimensions = {
            "workload": measurement.task.name,
            **dataclasses.asdict(self.case),
            "layers": measurement.task.record()["model"].get("layers"),
            "batch_size": measurement.flags["batch_size"],
            "devices": measurement.devices,
            "device_kind": block.get("devices", {}).get("kind"),
            "data": "synthetic" if measurement.data_location is None else "prepared",
        }
        return result_files.make(
            "bench",
            dimensions=dimensions,
            metrics=self._metrics(block) if self.status == "ok" else {},
            provenance=block,
            status=self.status,
            reason=self.reason,
            call=self.call,
            unit=measurement.task.family.unit,
            samples=self.samples,
            fingerprint=self.fingerprint,
            variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        )

    def _metrics(self, block: dict[str, Any]) -> dict[str, float | None]:
        metrics: dict[str, Any] = {"processes": len(self.samples)}
        for key in _MEDIANS:
            if values := [sample[key] for sample in self.samples if key in sample]:
                metrics[key] = statistics.median(values)
        if self.case.contender == "empty":
            return metrics
        cold = (sample["first_step_sec"] for sample in self.samples if sample["cold"])
        precision = block["precision"]
        flops_per_sec = metrics["tokens_per_sec"] * self.samples[0]["flops_per_token"]
        rates = (sample.get("matmul_flops_per_sec", 0) for sample in self.samples)
        return metrics | {
            "flops_per_sec": flops_per_sec,
            "matmul_flops_per_sec": max(rates) or None,
            "mfu": mfu(flops_per_sec, block["devices"], precision["realisation"]),
            "first_step_sec": next(cold, None),
            # The least, since the peak of a process that compiles may be the compiler's.
            "peak_memory_bytes": min(sample["peak_memory_bytes"] for sample in self.samples),
        }
