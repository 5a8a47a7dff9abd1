"""A mistake in a .py workload gets a message that names it, and no trial starts."""

import own_workloads
import pytest
import trials
from trials import FRAMEWORKS

OWN_LOSS = {"loss": None, "metric": "task.Metric('loss', False)"}
IN_BOTH = [
    ("del DEFINITION", {}, "needs DEFINITION"),
    ("del data", {}, "no function data"),
    ("del {framework}_model", {}, "neither pytorch_model"),
    ("", {"loss": None}, "defines no {framework}_loss"),
    ("def {framework}_loss(outputs, targets): pass", {}, "has both {framework}_loss"),
    ("def broken(:", {}, "SyntaxError"),
    ("import no_such_library", {}, "tiny.py, line"),
    ("", {"batch_size": 0}, "`batch_size` must be a whole number above 0"),
    ("", {"budget_sec": None}, "budget_sec"),
    ("", {"loss": "'mse'"}, "`loss` must be one of cross_entropy"),
    ("", {"metric": "'accuracy'"}, "`metric` must be a task.Metric"),
    ("", {"metric": "task.Metric('loss', True)"}, "needs higher_is_better=False"),
    ("", {"num_validation_examples": 22}, "'validation' has 21"),
    ("def data(): return split(9, 0)", {}, "must return a dict"),
    ("def data(): return {{'train': split(9, 0), 'valid': split(9, 1)}}", {}, "mean 'validation'"),
    ("def data(): return {{'train': split(9, 0), 'validation': arrays(9, 1)}}", {}, "a tuple"),
    ("def split(*unused): return task.Arrays(inputs=[1], labels=[1])", {}, "no `targets`"),
    ("def split(rows, seed): return open('gone.npy')", {}, "data() raised FileNotFoundError"),
    ("def {framework}_model(): return 3", {}, "{framework}_model() must return a"),
    ("def {framework}_model(depth): pass", {}, "missing a required argument: 'depth'"),
    (
        "def arrays(rows, seed): return np.ones((rows, 6)), np.zeros((rows, 1), int)",
        {},
        "cross_entropy needs logits",
    ),
    ("", OWN_LOSS | {"loss": "'squared_error'"}, "needs outputs of the targets' shape"),
    ("def {framework}_loss(outputs, targets): return outputs.mean()", OWN_LOSS, "Don't reduce it"),
    (
        "def {framework}_loss(outputs, targets): return (outputs[:, :1] - targets) ** 2",
        OWN_LOSS,
        "returned the shape (4, 4) for the targets (4,)",
    ),
    ("", {"metric": "task.Metric('f1', True)"}, "loss, accuracy, and never the metric 'f1'"),
    ("def metrics(outputs, targets): return {{'hit': targets}}", {}, "one number for 'hit'"),
    ("def metrics(outputs, targets): return outputs[99]", {}, "an eval raised IndexError"),
    ("def arrays(rows, seed): return np.full((rows, 6), np.nan), np.zeros(rows, int)", {}, "nan"),
]
IN_ONE = [
    ("pytorch", "def pytorch_model(): return nn.Linear(5, 3)", "given inputs (4, 6) float32"),
    ("pytorch", "def pytorch_model(): return nn.Linear(6, 2)", "stand for the labels 0 to 1"),
    ("jax", "def jax_model(): return nn.Dense(2)", "stand for the labels 0 to 1"),
    ("pytorch", "def pytorch_model(): return nn.Linear(6, 3).double()", "weight is float64"),
    ("jax", "def jax_model(): return nn.Dense(3, param_dtype=jnp.bfloat16)", "is bfloat16"),
    (
        "pytorch",
        "def pytorch_model(): return nn.Linear(6, 3).requires_grad_(False)",
        "no parameter",
    ),
    ("pytorch", "ONE = nn.Linear(6, 3)\ndef pytorch_model(): return ONE", "a new model each time"),
    (
        "pytorch",
        """
        class Noisy(nn.Linear):
            def forward(self, x):
                return super().forward(nn.functional.dropout(x))
        def pytorch_model(): return Noisy(6, 3)
        """,
        "Is dropout on in eval mode?",
    ),
    (
        "jax",
        "def jax_model(): return nn.Sequential([nn.Dense(3), nn.Dropout(0.5, (), False)])",
        "an eval raised InvalidRngError",
    ),
    (
        "pytorch",
        """
        def pytorch_model():
            return nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3, track_running_stats=False))
        """,
        "depends on the others in its batch",
    ),
    (
        "pytorch",
        """
        class Counting(nn.Linear):
            calls = 0
            def forward(self, x):
                self.calls += self.training
                return super().forward(x)
        def pytorch_model(): return Counting(6, 3)
        """,
        "changes the attribute calls",
    ),
]


def assert_refused(lab, capsys, framework, path, message, **flags):
    assert lab.run(framework, workload=path, **flags) == 2
    shown = capsys.readouterr().err
    assert message in shown and "Traceback" not in shown
    assert not (lab.path / "run").exists()
    return shown


@pytest.mark.parametrize(("extra", "settings", "message"), IN_BOTH, ids=[m for *_, m in IN_BOTH])
@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=pytest.mark.slow)])
def test_in_either_framework(lab, capsys, framework, extra, settings, message):
    path = own_workloads.write(lab.path, framework, extra.format(framework=framework), **settings)
    shown = assert_refused(lab, capsys, framework, path, message.format(framework=framework))
    assert str(path) in shown


@pytest.mark.parametrize(("framework", "extra", "message"), IN_ONE, ids=[m for *_, m in IN_ONE])
def test_in_a_model(lab, capsys, framework, extra, message):
    assert_refused(lab, capsys, framework, own_workloads.write(lab.path, framework, extra), message)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_what_a_file_lacks_for_a_flag(lab, capsys, framework):
    path, other = own_workloads.write(lab.path, framework), FRAMEWORKS[framework == "pytorch"]
    assert_refused(lab, capsys, other, path, f"defines no {other}_model()")
    assert_refused(lab, capsys, framework, path, "--remat knows no blocks", remat=True)
    assert_refused(lab, capsys, framework, path, "must divide a device's 8", micro_batch_size=3)
    assert_refused(lab, capsys, framework, lab.path / "gone.py", "can't read the workload file")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "message"),
    [("1 / 0", "line 25: running it raised ZeroDivisionError"), ("__import__('os')._exit(3)", "3")],
)
def test_the_child_that_reads_the_definition_passes_its_failure_on(lab, extra, message):
    path = own_workloads.write(lab.path, "pytorch", extra)
    done = trials.timetrial("run", *lab.flags("pytorch", workload=path))
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
