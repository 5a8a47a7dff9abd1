"""Tunes AdamW with Optuna, which stops bad trials early. All the trials score as one entry."""

import optuna

import timetrial


def search(workload="sotu_lm", trials=12, steps=200, **flags):
    def objective(trial):
        def on_eval(row):
            trial.report(row["validation/loss"], row["global_step"])
            if trial.should_prune():
                raise optuna.TrialPruned

        hparams = {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-1, log=True)}
        result = timetrial.run(
            **{"framework": "pytorch", "submission_path": "adamw", "workload": workload} | flags,
            **{"budget_steps": steps, "eval_every_steps": steps // 4, "rng_seed": 0},
            hparams=hparams,
            on_eval=on_eval,
        )
        return result["final"]["validation/loss"]

    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(objective, trials)
    return study


if __name__ == "__main__":
    print(search().best_params)
