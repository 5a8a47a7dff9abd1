"""Measures the seconds that each trial of a sweep takes beyond its steps and evals.

Usage: python scripts/trial_overhead.py [DATA_DIR]
"""

import itertools
import json
import statistics
import tempfile
from pathlib import Path

import goals

import timetrial

_RATES = [0.001, 0.002, 0.003, 0.005, 0.007, 0.01, 0.02]


def overhead_sec(framework: str, shares_code: bool, data_dir: str) -> float:
    """The median, from each trial's end to the next one's. The first also starts the worker."""
    with tempfile.TemporaryDirectory() as folder:
        timetrial.run(
            workload="sotu_lm",
            submission_path="adamw",
            framework=framework,
            grid={"learning_rate": _RATES},
            budget_steps=10,
            step_hint=400,
            reuse_compile_cache=shares_code,
            data_dir=data_dir,
            experiment_dir=folder,
        )
        ends = sorted((file.stat().st_mtime, file) for file in Path(folder).rglob("result.json"))
        beyond = []
        for (start, _), (end, file) in itertools.pairwise(ends):
            buckets = json.loads(file.read_text())["time_buckets_sec"]
            beyond.append(end - start - buckets["training"] - buckets["eval"])
        return statistics.median(beyond)


def main(argv: list[str]) -> int:
    return goals.report(
        goals.Result(
            f"{framework}, {'shared code' if shares_code else 'cold'}: seconds for each trial",
            overhead_sec(framework, shares_code, argv[0] if argv else "~/data"),
            below=1,
        )
        for framework, shares_code in (("pytorch", False), ("jax", False), ("jax", True))
    )


if __name__ == "__main__":
    goals.run_script(main)
