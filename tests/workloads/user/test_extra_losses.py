"""What looks like an extra loss is trained on, or refused."""

import own_workloads
import pytest
import trials
from trials import FRAMEWORKS

from timetrial.common.errors import UsageError

MODELS = {
    "pytorch": """
import dataclasses
Outputs, stop = dataclasses.make_dataclass("Outputs", ["logits", "z"]), torch.detach

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.gate = nn.Linear(6, 3), nn.Linear(6, 2)

    def forward(self, x):
        logits, rows, train = self.head(x), (self.gate(x) ** 2).sum(1), self.training
        extra = rows.mean()
        {body}

pytorch_model = Net
""",
    "jax": """
import flax.struct
stop = jax.lax.stop_gradient

class Outputs(flax.struct.PyTreeNode):
    logits: jax.Array
    z: jax.Array

class Net(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        logits, rows = nn.Dense(3)(x), (nn.Dense(2)(x) ** 2).sum(1)
        extra = rows.mean()
        {body}
""",
}
IN_BOTH = [
    ("return {'logits': logits, 'aux_loss': extra}", None, "output aux_loss"),
    ("return {'logits': logits, 'more': [{'z': extra}]}", None, "output more.0.z"),
    ("return {'logits': logits, 'kl': rows}", None, "output kl"),
    ("return logits, extra", "outputs[0]", "output 1"),
    ("return logits, rows", "outputs[0]", "output 1"),
    ("return Outputs(logits, extra)", "outputs.logits", "output z"),
]
DROPPED = [
    *(("pytorch", *case) for case in IN_BOTH),
    ("pytorch", "self.gate.balance = [extra]; return logits", None, "attribute gate.balance.0"),
    ("jax", "self.sow('losses', 'z', extra); return logits", None, "z in the collection 'losses'"),
    *(
        pytest.param("jax", *case, marks=pytest.mark.slow)
        for case in (
            *IN_BOTH[::3],
            IN_BOTH[-1],
            ("self.sow('intermediates', 'aux_loss', rows); return logits", None, "aux_loss in"),
            ("self.put_variable('losses', 'z', extra); return logits", None, "z in the"),
        )
    ),
]


def written(folder, framework, body, logits=None, added="0"):
    source = MODELS[framework].format(body=body)
    if logits is None:
        return own_workloads.write(folder, framework, source)
    source += f"def {framework}_loss(outputs, y): return ({logits}[:, 0] - y) ** 2 + {added}"
    return own_workloads.write(
        folder, framework, source, loss=None, metric="task.Metric('loss', False)"
    )


@pytest.mark.parametrize(("framework", "body", "logits", "message"), DROPPED)
def test_one_that_the_loss_does_not_use_is_refused(tmp_path, framework, body, logits, message):
    with pytest.raises(UsageError, match=f"{message}.* looks like an extra loss"):
        own_workloads.build(written(tmp_path, framework, body, logits), framework)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_figures_and_features_are_no_losses(tmp_path, framework):
    note = "self.sow('intermediates', 'size', rows.max()); " * (framework == "jax")
    outputs = "{'logits': logits * extra, 'scale': extra, 'loss': stop(extra), 'hidden': rows}"
    workload = own_workloads.build(
        written(tmp_path, framework, f"{note}return {outputs}"), framework
    )
    assert workload.parameter_count == 7 * 3 + 7 * 2


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=pytest.mark.slow)])
def test_one_that_is_added_as_the_message_says_is_trained_on(lab, framework):
    path = written(
        lab.path, framework, "return logits, extra * train, rows", "outputs[0]", "outputs[1]"
    )
    path.write_text(path.read_text() + "\ndef metrics(outputs, y): return {'z': outputs[2].mean()}")
    flags = {"tuning_ruleset": "external", "hparams": "learning_rate=0.1,weight_decay=0"}
    assert lab.run(framework, workload=path, step_hint=10, **flags) == 0
    first, *_, last = (float(row["validation/z"]) for row in trials.rows(lab.trial(framework)))
    assert last < first / 2
