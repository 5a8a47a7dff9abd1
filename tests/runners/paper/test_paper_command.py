"""`timetrial paper`. Most tests replace training with a law, in which Muon is 1.5 times as fast."""

import dataclasses
import json
import math
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import own_workloads
import pytest
import synthetic_runs
import trials

import timetrial
from timetrial.common.errors import UsageError
from timetrial.runners import dispatch
from timetrial.runners.paper import paper_file, rounds
from timetrial.runners.sweeps import shares, sweep
from timetrial.runners.trials import trial
from timetrial.scoring.paper_report import figures

FILE = """
framework = "pytorch"
workloads = ["sotu_lm"]
seeds = 4

[vary]
"model.width" = [64, 128]
budget_steps = [400, 800, 1600]

[tuning]
trials = 8

[optimizers.adamw]
tune = { learning_rate = [0.001, 0.003, 0.01] }

[optimizers.muon]
label = "Muon & <b>ours</b>"
tune = { learning_rate = [0.001, 0.003, 0.01] }
"""
SMALL = FILE.replace("[64, 128]", "[64]").replace("[400, 800, 1600]", "[400]")


class Simulation:
    def __init__(self, folder, data_dir):
        self.folder, self.data_dir, self.ran = folder, data_dir, []
        self.stop_after, self.fails, self.record = math.inf, lambda job: False, {}

    def paper(self, text, **flags):
        (self.folder / "paper.toml").write_text(text)
        self.ran = []
        places = {"experiment_dir": self.folder / "runs", "output_dir": self.folder / "out"}
        return timetrial.paper(self.folder / "paper.toml", data_dir=self.data_dir, **places | flags)

    def train(self, running, job, share=None):
        if len(self.ran) >= self.stop_after:
            running.stop.signal = signal.SIGINT
            return
        self.ran.append(job)
        if self.fails(job):
            running.failures.append((job, ValueError()))
            return
        task, is_muon, batch = job.task, "muon" in str(job.plugin_path), job.batch_size or 16
        off = math.log(
            (job.point or {}).get("learning_rate", 0.003) / (0.033 if is_muon else 0.003)
        )
        floor = 1 + 20 / task.config.width + 0.02 * off**2
        floor += np.random.default_rng(job.trial_seed).normal(0, 0.001)
        floor += 0.1 * is_muon * (job.options.state_precision == "8bit")
        steps = np.linspace(0, task.budget_steps or 2000, 11)[1:]
        losses = floor + 9 * ((1 + is_muon / 2) * steps * batch / 16) ** -0.5
        hit = next(
            (s for s, x in zip(steps, losses, strict=True) if math.exp(x) <= (task.target or 0)),
            None,
        )
        synthetic_runs.write_trial(
            Path(job.workload_folder.path).parent,
            list(zip(steps / 100, np.exp(losses).tolist(), strict=True)),
            study=None,
            trial=job.trial,
            workload=task.name,
            framework="pytorch",
            steps_per_sec=100,
            non_standard=["sotu_lm is a custom workload"],
            hyperparameters=job.point,
            parameters=50 * task.config.width**2,
            tokens_per_example=100 / 16,
            precision__flops_per_example=2000 * task.config.width**2,
            execution={"batch_size": batch, **job.options.execution.narrow_formats},
            seed__trial_seed=job.trial_seed,
            submission__sha256=str(is_muon),
            rules__target=task.target,
            rules__budget_steps=task.budget_steps,
            **self.record,
            result={
                "final": {"validation/loss": losses[-1]},
                "best": {"validation/ppl": math.exp(losses[-1])},
                "steps_to_target": hit and int(hit),
                "time_to_target_sec": hit and hit / 100,
                "wall_time_sec": 30,
                "optimizer_state_bytes": 2e6 if job.options.state_precision == "8bit" else 8e6,
            },
        )


@pytest.fixture
def simulation(lab, monkeypatch):
    made = Simulation(lab.path, lab.data_dir)
    monkeypatch.setattr(sweep.Sweep, "_run_one", lambda *given: made.train(*given))
    monkeypatch.setattr(rounds, "check", lambda *unused: None)
    monkeypatch.setattr(shares, "most", lambda framework: 1)
    return made


@pytest.fixture
def quick(simulation, monkeypatch):
    """Without the figures."""
    monkeypatch.setattr(
        figures, "draw", lambda results: dict.fromkeys(("curves", *figures._KINDS), ())
    )
    return simulation


def test_a_varied_format_gets_the_precision_study_and_finds_the_trials_in_fp32(quick):
    text = re.sub(r"tune = .*", "", SMALL)
    quick.paper(text)
    varied = text.replace("[vary]", '[vary]\nstate_precision = ["8bit", "fp32"]')
    quick.paper(varied)
    assert [job.options.state_precision for job in quick.ran] == ["8bit"] * 8
    for name in ("tables.md", "report.html"):
        page = (quick.folder / "out" / name).read_text()
        for part in ("fp32 + 8bit state vs fp32", "6.00 MB (75%)", "costs AdamW?", "costs more"):
            assert part in page
    assert len(list(quick.folder.glob("out/figures/precision_*.pdf"))) == 1
    with pytest.raises(UsageError, match="state_precision is no hyperparameter"):
        quick.paper(text + 'tune = { state_precision = ["8bit", "fp32"] }')


def test_it_tunes_confirms_and_finds_the_true_speedup(simulation):
    results = simulation.paper(FILE)["results"]
    muon, adamw = (results[results.optimizer == name] for name in ("muon", "adamw"))
    assert set(adamw.hparam_learning_rate) == {0.003}
    assert set(muon.hparam_learning_rate) == {0.033}
    assert list(muon.speedup) == pytest.approx([1.5] * 6, abs=0.02)
    assert ((muon.speedup_low < 1.5) & (muon.speedup_high > 1.5)).all()
    assert list(muon.caution) == ["", "", "extrapolated"] * 2
    assert set(muon.verdict) == {"better"}

    tuning, confirming = (
        {j.trial_seed for j in simulation.ran if stage in j.experiment}
        for stage in ("tuning", "confirming")
    )
    assert (len(tuning), len(confirming), tuning & confirming) == (1, 4, set())

    out = simulation.folder / "out"
    kinds = {re.sub("_(sotu|AdamW|Muon).*", "", path.name) for path in (out / "figures").iterdir()}
    assert kinds == {"curves", *figures._KINDS} - {"steps_batch"}
    page = (out / "report.html").read_text()
    assert "Muon &amp; &lt;b&gt;ours" in page and "<b>ours" not in page
    assert "budget_steps = [400, 800, 1600]" in page and "timetrial paper " in page
    assert "non-standard" not in page and "Before you quote" not in page
    assert "AlgoPerf entries" not in page  # The figure is of another width.
    latex = (out / "tables.tex").read_text()
    assert r"Muon \& \textless{}b" in latex and "learning\\_rate = 0.11" in latex


def test_the_baselines_own_budgets_extend_its_curve(quick):
    text = re.sub(r"tune = .*", "", SMALL).replace('"model.width" = [64]', "")
    text = text.replace("[optimizers.muon]", "[optimizers.muon]\nset.learning_rate = 0.033")
    quick.paper(text)
    results = quick.paper("baseline_budgets = [200, 1600]" + text)["results"]
    ran = {(job.plugin_path.parts[-3], job.task.budget_steps) for job in quick.ran}
    assert ran == {("adamw", 200), ("adamw", 1600)}
    assert list(results.budget_steps) == [400, 400, 200, 1600]
    assert (results.speedup[1], results.caution[1]) == (pytest.approx(1.5, abs=0.02), "")
    assert "AlgoPerf entries with a correlation" in (quick.folder / "out/report.html").read_text()


def test_targets_are_compared_across_batch_sizes(simulation):
    text = re.sub(r'"model.width".*\n.*\n', "batch_size = [16, 32]\n", FILE)
    results = simulation.paper(f"metric = 'steps'\n{text}\n[set]\ntarget = 4.1")["results"]
    assert list(results.speedup.dropna()) == pytest.approx([1.5, 1.5], abs=0.1)
    assert results["median"][0] == pytest.approx(2 * results["median"][2], rel=0.1)
    assert (simulation.folder / "out/figures/steps_batch_sotu_lm.pdf").exists()


def test_it_resumes_after_an_interruption_and_reruns_nothing(quick):
    whole = quick.paper(SMALL, experiment_dir=quick.folder / "whole")["results"]
    count, quick.stop_after = len(quick.ran), 7
    with pytest.raises(KeyboardInterrupt):
        quick.paper(SMALL)
    quick.stop_after = math.inf
    assert quick.paper(SMALL)["results"].equals(whole)
    assert len(quick.ran) == count - 7
    assert quick.paper(SMALL)["results"].equals(whole) and not quick.ran


@pytest.mark.parametrize(
    ("old", "new", "count"),
    [
        ("seeds = 4", "seeds = 5", 2),
        ("[400]", "[800, 400]", 16),
        ("trials = 8", "trials = 9", 0),
        ("[vary]", "[vary]\nprecision = ['fp32']\nbatch_size = [16]\nmodel.layers = [2]", 0),
        ("[optimizers.muon]\nlabel = ", "[optimizers.new]\npath = 'muon'\n# ", 0),
        ("[optimizers.muon]", "[optimizers.nadamw]\n[optimizers.muon]", 4),
        ("seeds = 4", "seeds = 4\nrng_seed = 1", 16),
    ],
)
def test_an_edit_runs_only_what_it_adds(quick, old, new, count):
    quick.paper(SMALL)
    quick.paper(SMALL.replace(old, new))
    assert len(quick.ran) == count


def test_an_edited_plugin_runs_again_and_keeps_its_old_trials(quick):
    text = f"{SMALL}\n[optimizers.mine]\npath = 'mine.py'"
    for source in ("import torch", "import torch  # Edited."):
        (quick.folder / "mine.py").write_text(source)
        quick.paper(text)
    assert [job.plugin_path.name for job in quick.ran] == ["mine.py"] * 4
    assert len(list(quick.folder.glob("runs/confirming/*/mine-*"))) == 2


def test_an_edit_of_a_plugin_ends_a_running_command_and_reaches_no_trial(quick):
    plugin = quick.folder / "mine.py"
    plugin.write_text("import torch")
    quick.fails = lambda job: not plugin.write_text("import torch  # Edited.")
    with pytest.raises(UsageError, match="edited after this command had started"):
        quick.paper(f"{SMALL}\n[optimizers.mine]\npath = 'mine.py'")
    elsewhere = dataclasses.replace(quick.ran[-1], experiment="elsewhere")
    with pytest.raises(UsageError, match="edited after this command had started"):
        trial.run(elsewhere)


def test_a_dry_run_counts_the_trials_and_then_the_time(quick, capsys):
    assert quick.paper(SMALL, dry_run=True)["trials_left"] == 24
    assert not (quick.ran or (quick.folder / "runs").exists() or (quick.folder / "out").exists())
    quick.stop_after = 6
    with pytest.raises(KeyboardInterrupt):
        quick.paper(SMALL)
    assert quick.paper(SMALL, dry_run=True)["trials_left"] == 13
    told = "at most 13 are left. At the pace so far, they would take 6.5 minutes."
    assert told in capsys.readouterr().out


def test_an_edge_that_remains_reaches_the_tables(quick):
    results = quick.paper(SMALL.replace("trials = 8", "trials = 3"))["results"]
    assert list(results.edges) == ["", "learning_rate"]
    assert "0.01{*}" in (quick.folder / "out/tables.tex").read_text()
    assert "at the upper edge" in (quick.folder / "out/report.html").read_text()


def test_a_tuned_rival_gets_no_verdict_over_an_untuned_baseline(quick):
    results = quick.paper(re.sub("tune = .*", "", SMALL, count=1))["results"]
    assert (results.verdict[1], results.caution[1]) == ("not resolved", "unequal tuning")
    assert {job.point for job in quick.ran if "adamw" in job.experiment} == {None}


def test_a_failed_trial_is_reported_and_tried_again_by_the_next_command(quick):
    quick.fails = lambda job: job.point["learning_rate"] == 0.11 or job.study == 3
    assert len(quick.paper(SMALL)["failed"]) == 3
    page = (quick.folder / "out/report.html").read_text()
    assert "failed with learning_rate 0.11" in page and "AdamW lacks 1 confirming run" in page
    quick.fails = lambda job: False
    assert quick.paper(SMALL)["failed"] == [] and len(quick.ran) == 3


def test_a_paper_whose_trials_all_fail_still_says_so(simulation):
    simulation.fails = lambda job: True
    assert simulation.paper(FILE)["results"]["median"].isna().all()
    assert "no tuning trial of AdamW" in (simulation.folder / "out/report.html").read_text()


def test_a_model_changes_in_several_keys_at_once(tmp_path):
    ladder = "model = [{ width = 64, mlp_width = 256 }, { width = 32, mlp_width = 128 }]"
    (tmp_path / "paper.toml").write_text(SMALL.replace('"model.width" = [64]', ladder))
    tasks = [each.task for each in paper_file.read(tmp_path / "paper.toml").settings]
    assert [(t.config.width, t.config.mlp_width, t.target) for t in tasks] == [
        (64, 256, None),
        (32, 128, None),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "unknown key 'seed'. Did you mean 'seeds'"),
        ("seeds = 4", "seeds = 0", "`seeds` must be a whole number above 0"),
        ("seeds = 4", "seeds = 60000", "over 100,000 trials"),
        ("seeds = 4", "baseline = 'adam'", "unknown baseline 'adam'. Did you mean 'adamw'"),
        ("seeds = 4", "metric = 'steps'", "no target for this model"),
        ("seeds = 4", "baseline_budgets = [400]", "values that `vary.budget_steps` lacks"),
        ("seeds = 4", "baseline_budgets = [0.5]", "each a whole number"),
        ("seeds = 4", "baseline_budgets = [9]\nmetric = 'steps'", "serve a fit to losses"),
        ("seeds = 4", "seeds = ", "not valid TOML"),
        ("model.width", "model.widht", "Did you mean 'model.width'"),
        ("[64]", "[63]", "must split into `model.heads`"),
        ("[64]", "64", "must be a list of values. One value goes in .set."),
        ("[64]", "[64, 64]", "each of its values once"),
        ("[400]", "[400]\ntokens_per_parameter = [2]", "give only one of"),
        ("budget_steps = [400]", "", "no target for this model"),
        ("[tuning]", "[set]\nbudget_steps = 4\n[tuning]", "in both .set. and .vary."),
        ("trials = 8", "trials = 2\nmethod = 'grid'", "has 3 points"),
        ("optimizers.muon", "optimizers.mine", "needs a `path`"),
        ("label = ", "path = 'soap.py'\n# ", "no plug-in file at"),
        ("label = ", "label = 'AdamW'\n# ", "the same `label`"),
        ("label = ", "set = { learning_rate = 1 }\n# ", "in both `set` and `tune`"),
        ("label = ", "set = { batch_size = 64 }\n# ", "other amounts of data"),
        ("[0.001, 0.003, 0.01]", "{ min = 1, max = 2 }", "A range needs `tuning.method` halton"),
        ("[0.001, 0.003, 0.01]", "[]", "at least one value"),
        ("[0.001, 0.003, 0.01]", "[nan]", "a finite number"),
    ],
)
def test_a_mistake_in_the_file_is_refused_before_any_trial(quick, old, new, message):
    with pytest.raises(UsageError, match=message):
        quick.paper(SMALL.replace(old, new))
    assert not quick.ran


REAL = """
framework = "{framework}"
workloads = ["{workload}"]
seeds = 1
vary = {{ {budget}, model.width = [8] }}
tuning.trials = 2
optimizers.adamw = {{ set.schedule = "wsd", tune.learning_rate = [1e-5, 0.02] }}
"""


def real_paper(lab, text, *flags):
    (lab.path / "paper.toml").write_text(text)
    places = (f"--experiment_dir={lab.path / 'runs'}", f"--data_dir={lab.data_dir}")
    return dispatch.main(["paper", str(lab.path / "paper.toml"), *places, *flags])


@pytest.mark.slow
@pytest.mark.parametrize("framework", trials.FRAMEWORKS)
def test_real_trials_make_a_paper_that_may_move(lab, capfd, framework):
    workload = own_workloads.write(lab.path, framework) if framework == "jax" else lab.workload()
    ratio = 2 if framework == "jax" else 0.5
    text = REAL.format(
        framework=framework, workload=workload.name, budget=f"tokens_per_parameter = [{ratio}]"
    )
    assert real_paper(lab, text) == 0
    found = timetrial.load(lab.path / "runs" / "confirming").trials.iloc[0]
    assert (found.learning_rate, found.schedule, found["model.width"]) == (0.02, "wsd", 8)
    assert found.budget_tokens == math.ceil(ratio * found.parameters) <= found.tokens
    assert 4 < found.flops / (found.parameters * found.tokens) < 9 or framework == "jax"
    assert f"{found.final_validation_loss:#.5g}" in capfd.readouterr().out

    moved = dataclasses.replace(lab, path=lab.path.with_name(f"{lab.path.name}_moved"))
    shutil.move(lab.path, moved.path)
    assert real_paper(moved, text) == 0
    assert "3 trials are finished, and at most 0 are left" in capfd.readouterr().out


@pytest.mark.slow
def test_a_dry_run_finds_a_hyperparameter_that_the_plugin_refuses(lab, capfd):
    text = REAL.format(
        framework="pytorch", workload=lab.workload().name, budget="budget_steps = [9]"
    )
    assert real_paper(lab, text.replace("wsd", "wds"), "--dry_run") == 2
    assert "adamw on tiny: unknown schedule 'wds'" in capfd.readouterr().err
    assert not (lab.path / "runs").exists()


def test_the_docs_show_the_example_file_and_it_is_valid():
    example = trials.ROOT / "examples" / "paper.toml"
    assert example.read_text() in (trials.ROOT / "docs" / "comparison.md").read_text()
    assert len(paper_file.read(example).settings) == 4


def test_only_untimed_trials_share_code_and_fill_the_machine(quick, monkeypatch):
    def ways():
        return {(j.options.parallel_trials, j.options.reuse_compile_cache) for j in quick.ran}

    monkeypatch.setattr(shares, "most", lambda framework: 3)
    text = SMALL + "[set]\ntarget = 6.0\neval_every_steps = 40\n"
    quick.paper('metric = "steps"\n' + text)
    assert ways() == {(3, True)}
    quick.paper('metric = "seconds"\n' + text)  # No trial of those may be taken for a timed one.
    assert ways() == {(1, False)}
    assert len(quick.ran) > 8


def test_seconds_from_two_kinds_of_node_choose_no_point(quick):
    text = 'metric = "seconds"\n' + SMALL + "[set]\ntarget = 6.0\n"
    quick.stop_after = 6
    with pytest.raises(KeyboardInterrupt):
        quick.paper(text)
    file = Path(quick.ran[0].folder.path, "result.json")
    result = json.loads(file.read_text())
    result["provenance"]["devices"]["kind"] = "another"
    file.write_text(json.dumps(result))
    quick.stop_after = math.inf
    with pytest.raises(UsageError, match=r"ran on different hardware.*another"):
        quick.paper(text)


def test_an_untimed_trial_reaches_its_target_however_long_it_took(quick, capsys):
    quick.record = {"rules__reuse_compile_cache": True, "rules__budget_sec": 0.01}
    text = 'metric = "steps"\n' + SMALL + "[set]\ntarget = 7.0\neval_every_steps = 40\n"
    assert (quick.paper(text)["results"]["median"] < 400).all()
    assert "past the budget" not in capsys.readouterr().err
