"""A result says what produced it."""

import json
import sys

import own_workloads
import plugin_kit
import pytest
import torch
import trials

from timetrial.runners import dispatch
from timetrial.runners.plugins.hyperparameters import Point

LATE_IMPORTS = {
    "in a function": "import late_helper as helper",
    "by name": "helper = __import__('late_' + 'helper')",
}


@pytest.fixture(params=LATE_IMPORTS)
def with_helper(request, lab):
    source = f"def on_step(workload, step):\n    if step > 1: {LATE_IMPORTS[request.param]}"
    plugin = plugin_kit.write(lab.path, "pytorch", source)

    def run(rate, **flags):
        (lab.path / "late_helper.py").write_text(f"RATE = {rate}")
        sys.modules.pop("late_helper", None)
        assert (
            lab.run("pytorch", submission_path=plugin, workload=lab.workload(target=2), **flags)
            == 0
        )

    yield run
    sys.modules.pop("late_helper", None)
    sys.path.remove(str(lab.path))


def test_a_helper_that_is_imported_late_is_saved_and_keeps_two_algorithms_apart(lab, with_helper):
    for study, rate in enumerate((1, 1, 20)):
        with_helper(rate, experiment_name=f"runs/mine/study_{study}", max_global_steps=3)
    saved = lab.trial("pytorch", "runs/mine/study_2") / "source_0"
    assert (saved / "late_helper.py").read_text() == "RATE = 20"
    assert (saved / "plugin.py").read_text() == (lab.path / "plugin.py").read_text()
    flags = [f"--submission_directory={lab.path}/runs", f"--output_dir={lab.path}"]
    assert dispatch.main(["score", *flags]) == 0
    assert len(trials.rows(lab.path, "scores.csv")) == 2


def test_a_resume_notices_an_edit_to_it_and_only_that(lab, with_helper):
    for rate, steps, marks in ((1, 1, 0), (1, 4, 0), (1, 5, 0), (20, 7, 1)):
        with_helper(rate, max_global_steps=steps, resume_last_run=True)
        assert len(trials.result(lab.trial("pytorch"))["non_standard"][1:]) == marks


def install(site, name, version, source=""):
    (site / name).mkdir(parents=True, exist_ok=True)
    (site / name / "__init__.py").write_text(source)
    (info := site / f"{name}.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text(f"{name}/__init__.py,,\n")


@pytest.fixture
def site(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("site")
    install(folder, "kernels", "0.3")
    install(folder, "fancy", "1.0", "import kernels")
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in ("fancy", "kernels"):
        sys.modules.pop(name, None)


def test_two_versions_of_an_optimizers_library_are_two_entries(lab, site):
    plugin = plugin_kit.write(lab.path, "pytorch", "def on_step(*unused):\n    import fancy")
    flags = {"submission_path": plugin, "workload": lab.workload(target=2), "max_global_steps": 1}
    for study, version in enumerate(("1.0", "1.0", "2.0")):
        install(site, "fancy", version, "import kernels")
        assert lab.run("pytorch", experiment_name=f"runs/mine/study_{study}", **flags) == 0
    record = trials.result(lab.trial("pytorch", "runs/mine/study_2"))["provenance"]
    packages = record["submission"]["packages"]
    assert (packages["fancy"], packages["kernels"], "jax" in packages) == ("2.0", "0.3", False)
    flags = [f"--submission_directory={lab.path}/runs", f"--output_dir={lab.path}"]
    assert dispatch.main(["score", *flags]) == 0
    entries = [row["submission"] for row in trials.rows(lab.path, "scores.csv")]
    assert sorted(entries) == [f"mine [plug-in's fancy: {v}]" for v in ("1.0", "2.0")]


def test_a_workloads_libraries_are_recorded_and_a_resume_notices_an_upgrade(lab, site):
    flags = {"workload": own_workloads.write(lab.path, "pytorch", "import fancy")}
    assert lab.run("pytorch", max_global_steps=1, **flags) == 0
    assert trials.result(lab.trial("pytorch"))["provenance"]["workload_packages"]["fancy"] == "1.0"
    install(site, "fancy", "1.1", "import kernels")
    assert lab.run("pytorch", max_global_steps=2, resume_last_run=True, **flags) == 0
    assert "workload's libraries changed" in trials.result(lab.trial("pytorch"))["non_standard"][-1]


def test_the_thread_count_is_recorded_as_the_plugin_left_it(lab):
    before = torch.get_num_threads()
    plugin = plugin_kit.write(lab.path, "pytorch", "def on_step(*unused): torch.set_num_threads(3)")
    try:
        assert lab.run("pytorch", submission_path=plugin, max_global_steps=1) == 0
    finally:
        torch.set_num_threads(before)
    assert trials.result(lab.trial("pytorch"))["provenance"]["devices"]["threads"] == 3


def tuned(lab, point, source="", **flags):
    (lab.path / "points.json").write_text(json.dumps([point]))
    flags |= {"tuning_ruleset": "external", "tuning_search_space": lab.path / "points.json"}
    assert (
        lab.run("pytorch", submission_path=plugin_kit.write(lab.path, "pytorch", source), **flags)
        == 0
    )
    return trials.result(lab.trial("pytorch"))["non_standard"][1:]


def test_a_hyperparameter_that_is_never_read_is_named_and_marked(lab, capsys):
    assert tuned(lab, {"lr": 0.5, "dropout_rate": 0.0}) == ["the hyperparameter lr was never read"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "never read the hyperparameter 'lr'. It looked for 'learning_rate'" in warning


def test_one_that_is_read_late_or_before_a_resume_is_not(lab, capsys):
    source = """
        def data_selection(workload, queue, state, model, model_state, point, global_step, rng):
            global_step == 3 and point.decay
            return next(queue)
    """
    for steps in (5, 10):
        assert tuned(lab, {"decay": 1}, source, max_global_steps=steps, resume_last_run=True) == []
    assert capsys.readouterr().err == ""


def test_the_recipe_leaves_a_plugin_its_own_hyperparameters(lab):
    source = """
        from timetrial.submissions.recipe import Settings
        def data_selection(workload, queue, state, model, model_state, point, *unused):
            Settings.of(point), getattr(point, "frequency", 10)
            return next(queue)
    """
    assert tuned(lab, {"frequency": 5}, source) == []


def test_on_a_users_model_a_setting_without_effect_is_marked(lab):
    settings = {"loss": "'squared_error'", "metric": "task.Metric('loss', False)"}
    extra = "def split(rows, seed): return task.Arrays(inputs=(x := arrays(rows, seed)[0]), "
    path = own_workloads.write(lab.path, "pytorch", f"{extra}targets=x[:, :3])", **settings)
    assert tuned(lab, {"label_smoothing": 0.1}, workload=path, max_global_steps=1) == [
        "label_smoothing has no effect, since the model has a loss that doesn't take it"
    ]


def test_what_algoperf_ignores_too_is_named_and_not_marked(lab, capsys):
    assert tuned(lab, {"dropout_rate": 0.1, "aux_dropout_rate": 0.1}) == []
    assert "warning: dropout_rate has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("use", "unread"),
    [
        ("print(point); hash(point); point == point", ["rate", "beta"]),
        ("point.rate; point.rate; getattr(point, 'gamma', 0)", ["beta"]),
        ("point[-1]", ["rate"]),
        ("a, b = point", []),
        ("dict(**point._asdict())", []),
        ("point._asdict().get('rate')", ["beta"]),
    ],
)
def test_what_counts_as_reading(use, unread):
    point = Point({"rate": 0.1, "beta": 0.9})
    exec(use, {"point": point.as_namedtuple})
    assert point.unread([use.encode()]) == unread
    assert point.as_namedtuple == (0.1, 0.9)


def test_so_does_reading_in_compiled_code():
    point = Point({"beta": 0.9})
    values = point.as_namedtuple
    with torch.compiler.set_stance("default"):
        assert torch.compile(lambda x: x * values.beta, backend="eager")(torch.ones(())) == 0.9
    assert point.unread([]) == []


@pytest.mark.parametrize(("length", "kernel"), [(128, "splash"), (64, "xla")])
def test_the_kernel_that_ran_is_the_one_on_record(lab, monkeypatch, length, kernel):
    monkeypatch.setattr(
        "timetrial.workloads.families.lm.jax.attention.kernel_name",
        lambda _, policy, *unused: "splash" if policy.mode == "bf16" else "xla",
    )
    source = f"""
        def step(workload, state, params, batch, rng):
            short = {{"inputs": batch["inputs"][:, :{length}]}}
            jax.eval_shape(lambda: workload.model_fn(params, short, None, None, rng, True))
            return state, params
    """
    flags = {"submission_path": plugin_kit.write(lab.path, "jax", source), "skip_evals": True}
    flags |= {"workload": lab.workload(model={"context": 128}), "precision": "bf16"}
    assert lab.run("jax", max_global_steps=1, **flags) == 0
    assert trials.result(lab.trial("jax"))["provenance"]["precision"]["attention_kernel"] == kernel
