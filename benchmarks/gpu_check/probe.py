"""Measures each mode's matmul error: `python -m timetrial.benchmarks.gpu_check.probe FRAMEWORK`."""

import sys

from timetrial.benchmarks import result_files
from timetrial.common.storage import Folder
from timetrial.runners.trials import provenance
from timetrial.runners.trials.checks import idle_gpu, precision_check
from timetrial.workloads import registry
from timetrial.workloads.execution import Execution
from timetrial.workloads.precision import MODES


def main(framework: str) -> None:
    """Writes its record in the working folder."""
    workloads = (
        registry.build(registry.find_task("sotu_lm"), framework, Execution(mode)) for mode in MODES
    )
    measured = {w.precision.mode: (w.platform, precision_check.measure(w)) for w in workloads}
    platform = measured["fp32"][0]
    record = result_files.make(
        "probe",
        dimensions={"framework": framework, "platform": platform},
        metrics={f"{mode}_error": block["matmul_error"] for mode, (_, block) in measured.items()},
        modes={mode: block for mode, (_, block) in measured.items()},
        idle_gpu=idle_gpu.explain(framework) if platform == "cpu" else None,
        provenance=provenance.of_machine(),
    )
    result_files.write(Folder.at("."), f"probe_{framework}", record)


if __name__ == "__main__":
    main(sys.argv[1])
