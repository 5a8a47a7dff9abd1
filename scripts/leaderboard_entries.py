"""Runs eight of AlgoPerf's self-tuning entries in JAX, for `timetrial correlate`.

    python scripts/leaderboard_entries.py --workload=proxy --experiment_dir=entries

Each entry is rebuilt from its published settings, under the name that its logs have.
"""

import argparse
from pathlib import Path
from typing import Any

import timetrial

_MUON = str(Path(__file__).with_name("leaderboard_muon.py"))


def _adam(rate: float, beta1: float, beta2: float, decay: float, warmup: float) -> dict[str, Any]:
    return {
        "learning_rate": rate,
        "one_minus_beta1": round(1 - beta1, 4),
        "beta2": beta2,
        "weight_decay": decay,
        "warmup_factor": warmup,
        "grad_clip": None,
    }


#: The plug-in and its hyperparameters. Without a `dropout_rate`, an entry has the model's own.
ENTRIES: dict[str, tuple[str, dict[str, Any]]] = {
    "nadamw": ("nadamw", _adam(1.908e-3, 0.9091, 0.9989, 0.0812, 0.1) | {"dropout_rate": 0.0}),
    "nadamw_baselinev05": (
        "nadamw",
        _adam(1.749e-3, 0.9327, 0.9955, 0.0812, 0.02) | {"dropout_rate": 0.1},
    ),
    "nadamw_resnet": (
        "nadamw",
        _adam(4.127e-3, 0.9922, 0.9966, 0.0537, 0.05) | {"dropout_rate": 0.1},
    ),
    "ademamix": (
        "ademamix",
        _adam(2e-3, 0.8, 0.995, 0.1, 0.02)
        | {"alpha": 8, "beta3": 0.9995, "grad_clip": 0.5}
        | {"alpha_warmup_steps": 500_000, "beta3_warmup_steps": 500_000},
    ),
    "lion": ("lion", _adam(2e-4, 0.95, 0.98, 0.5, 0.02)),
    "schedule_free_adamw_v2": (
        "schedule_free_adamw",
        _adam(2.5e-3, 0.9, 0.9955, 0.0812, 0.015) | {"label_smoothing": 0.2},
    ),
    "muon_torch_replicated_torch_hps": (
        _MUON,
        _adam(0.01, 0.9, 0.999, 0.0, 0.05) | {"dropout_rate": 0.1, "label_smoothing": 0.1},
    ),
    "muon_torch_replicated_jax_hps": (
        _MUON,
        _adam(1.357e-4, 0.9659, 0.8629, 0.0128, 0.0)
        | {"adam_nesterov": True, "dropout_rate": 0.0, "muon_nesterov": False}
        | {"muon_rate": 3.884e-3, "muon_momentum": 0.9561, "muon_decay": 0.024},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="proxy")
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--experiment_dir", default="entries")
    parser.add_argument("--data_dir", default="~/data")
    parser.add_argument("--num_studies", type=int, default=3)
    parser.add_argument("--rng_seed", type=int, default=0)
    flags = vars(parser.parse_args())
    for name in flags.pop("entries"):
        plugin, hparams = ENTRIES[name]
        timetrial.run(
            framework="jax",
            submission_path=plugin,
            hparams=hparams,
            experiment_name=name,
            resume_last_run=True,
            reuse_compile_cache=True,
            save_checkpoints=False,
            diagnostics=False,
            **flags,
        )


if __name__ == "__main__":
    main()
