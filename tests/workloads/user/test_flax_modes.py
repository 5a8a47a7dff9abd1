"""However a module's mode is switched, it trains in training mode or is refused."""

import jax
import numpy as np
import own_workloads
import pytest
import torch
from own_workloads import KEY

from timetrial.common.errors import UsageError
from timetrial.runners.trials.checks import precision_check
from timetrial.workloads import spec

MODEL = """
class Block(nn.Module):
    @nn.compact
    def __call__(self, x, is_train=False):
        return nn.Dropout(0.5, deterministic=not is_train)(nn.BatchNorm(not is_train)(x))

class Net(nn.Module):
    {field}

    @nn.compact
    def __call__(self, x, {arguments}):
        x = x * self.param("gain", nn.initializers.ones, 6)
        return ({body})[:, :3]

def jax_model():
    return Net()
"""


def built(folder, arguments="", trains="", field="", body=None):
    source = MODEL.format(arguments=arguments, field=field, body=body or f"Block()(x, {trains})")
    return own_workloads.build(own_workloads.write(folder, "jax", source), "jax")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("arguments", "trains", "field"),
    [
        ("is_train=False", "is_train", ""),
        slow("use_running_average=True", "not use_running_average", ""),
        slow("*, inference", "not inference", ""),
        slow("mode='test'", "mode != 'test'", ""),
        slow("**kwargs", "not kwargs.get('is_eval', True)", ""),
        slow("**kwargs", "**kwargs", ""),
        slow("", "self.training", "training: bool = False"),
        slow("eval=None", "not nn.merge_param('eval', self.eval, eval)", "eval: bool = True"),
    ],
)
def test_a_usual_switch_is_set_both_ways(tmp_path, arguments, trains, field):
    workload = built(tmp_path, arguments, trains, field)
    model = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), workload.abstract_model())
    batch = workload.to_device(workload.sample(8))

    def drops_and_moves(mode):
        traced = jax.make_jaxpr(lambda: own_workloads.outputs(workload, model, batch, mode))()
        return "random_bits" in str(traced), "reduce_sum" in str(traced)

    assert drops_and_moves(spec.ForwardPassMode.TRAIN) == (True, True)
    assert drops_and_moves(spec.ForwardPassMode.EVAL) == (False, False)
    assert workload.model.has_dropout and workload.model.has_batch_statistics


BY_HAND = "x * jax.random.bernoulli(self.make_rng('dropout'), 0.5, x.shape) if noisy else x"
ATTENTION = "nn.MultiHeadAttention(1, dropout_rate=0.1, deterministic=True)(x[:, None])[:, 0]"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"arguments": "fit=False", "trains": "fit"}, "BatchNorm_0, .* `fit` switches the mode"),
        ({"arguments": "noisy=False", "body": BY_HAND}, "`noisy` switches the mode"),
        slow({"field": "fit: bool = False", "trains": "self.fit"}, "`fit` switches the mode"),
        slow({"arguments": "stage=0", "trains": "stage == 1"}, "would train in eval mode. Give"),
        slow({"arguments": "noisy=0", "body": BY_HAND}, "the model would train in eval mode. Give"),
        slow({"body": ATTENTION}, "MultiHeadAttention_0 would train in eval mode"),
        slow({"arguments": "train", "body": "Block()(Block()(x, train))"}, "given its `is_train`"),
        slow(
            {"arguments": "train, fit=False", "body": "Block()(Block()(x, train), fit)"},
            "`fit` switches the mode",
        ),
    ],
)
def test_a_layer_that_would_stay_in_eval_mode_is_refused(tmp_path, parts, message):
    with pytest.raises(UsageError, match=message):
        built(tmp_path, **parts)


@pytest.mark.slow
def test_layers_that_are_meant_to_stay_in_eval_mode_do(tmp_path, capsys):
    frozen = "x + jax.lax.stop_gradient(Block()(x))"
    fixed = "nn.BatchNorm(True, momentum=1)(nn.Dropout(0.0, deterministic=True)(x))"
    for body in (frozen, fixed):
        workload = built(tmp_path, body=body)
        assert not (workload.model.has_dropout or workload.model.has_batch_statistics)
        assert workload.model.warning is None
    body = "nn.BatchNorm(self.freezes or not train)(Block()(x, train))"
    precision_check.audit_model(built(tmp_path, "train", field="freezes: bool = True", body=body))
    assert "keeps BatchNorm_0 in eval mode" in capsys.readouterr().err


def test_a_pytorch_model_gets_a_switch_that_it_asks_for(tmp_path):
    source = """
        class Net(nn.Linear):
            def forward(self, x, training=False):
                return nn.functional.dropout(super().forward(x), 0.5, training)
        def pytorch_model(): return Net(6, 3)
    """
    workload = own_workloads.build(own_workloads.write(tmp_path, "pytorch", source), "pytorch")
    model, batch = workload.init_model_fn(KEY), workload.to_device(workload.sample(64))
    found = (
        own_workloads.outputs(workload, model, batch, mode)[0] for mode in spec.ForwardPassMode
    )
    assert [bool(torch.any(outputs == 0)) for outputs in found] == [True, False]
