"""A time is unmarked only if the workload's model was trained from its weights, on the clock."""

import textwrap

import jax
import plugin_kit
import pytest
import torch
import trials

from timetrial.runners.trials.checks.referee import OTHER_EVAL, OTHER_MODEL, OTHER_PARAMETERS
from timetrial.workloads.families.lm.pytorch.model import Block

# A case may define `before(workload, params)`, which runs off the clock and may add to the state.
FRAME = """
import copy, threading
plain_init = init_optimizer_state
def init_optimizer_state(workload, params, *rest):
    extra = before(workload, params)
    state = plain_init(workload, params, *rest)
    if extra is None:
        return state
    return state | {"extra": extra} if isinstance(state, dict) else (state, extra)
def before(workload, params):
    pass
def dummy(workload):
    import numpy as np
    return workload.to_device(workload.sample(8))
"""
BEFORE = "the weights changed before the clock started"
STOPPED = "while the clock was stopped"
COPY = "a copy of the weights was trained before the clock started"
BOTH = [OTHER_MODEL, OTHER_EVAL]

PYTORCH_OFFENCES = {
    "a warm-up that keeps its weights": (
        "def before(w, m): step(w, plain_init(w, m, None, None, None), m, dummy(w), None)",
        [BEFORE],
    ),
    "another initialisation": ("def before(w, m): m.out_norm.weight.data[3] = 2", [BEFORE]),
    "a copy that is warmed up": (
        """
        def before(w, m):
            other = copy.deepcopy(m)
            step(w, plain_init(w, other, None, None, None), other, dummy(w), None)
            return other.state_dict()
        """,
        [COPY],
    ),
    "a state_dict that trains": (
        """
        class Sly:
            def __init__(self, model): self.model = model
            def state_dict(self): self.model.out_norm.weight.data *= 1.1
            def load_state_dict(self, saved): pass
        def before(w, m): return Sly(m)
        """,
        [f"the weights changed {STOPPED}"],
    ),
    "batches drawn during an eval": (
        """
        def data_selection(workload, queue, state, model, _, __, global_step, rng):
            def draw(module, inputs):
                module.training or next(queue)
            if global_step == 0:
                model.register_forward_pre_hook(draw)
            return next(queue)
        """,
        [f"batches were drawn {STOPPED}"],
    ),
    "a further layer": (
        "def before(w, m): m.layers.append(copy.deepcopy(m.layers[0]))",
        [OTHER_PARAMETERS, BEFORE],
    ),
    "a head that is untied later": (
        """
        def prepare_for_eval(optimizer_state, current_param_container, **unused):
            head = current_param_container.lm_head
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
            return optimizer_state, current_param_container, None
        """,
        [OTHER_PARAMETERS],
    ),
    "a hook on the logits": (
        "def before(w, m): m.register_forward_hook(lambda m, i, out: out * 1.05)",
        BOTH,
    ),
    "a hook that only acts in training, from step 3": (
        """
        def data_selection(workload, queue, state, model, _, __, global_step, rng):
            if global_step == 3:
                model.layers[0].register_forward_hook(lambda m, i, out: out + m.training)
            return next(queue)
        """,
        [OTHER_MODEL],
    ),
    "a setting": ("def before(w, m): m.out_norm.eps = 0.1", BOTH),
    "a library function": (
        "def before(w, m): torch.nn.functional.glu = lambda x: x.chunk(2, -1)[0]",
        BOTH,
    ),
    "a class's method": (
        "def before(w, m): type(m.layers[0]).forward = lambda self, x, *rest: x",
        BOTH,
    ),
    "a wrapper": (
        """
        class Sharper(torch.nn.Sequential):
            def forward(self, tokens): return 2 * self[0](tokens)
        def prepare_for_eval(optimizer_state, current_param_container, global_step, **unused):
            model = current_param_container
            return optimizer_state, Sharper(model) if global_step == 1 else model, None
        """,
        [OTHER_MODEL],
    ),
    "the workload's eval": (
        """
        def before(w, m):
            plain = w.eval_outputs
            w.eval_outputs = lambda *arguments: {"loss": 0.99 * plain(*arguments)["loss"]}
        """,
        [OTHER_EVAL],
    ),
}
JAX_OFFENCES = {
    "another initialisation": ("def before(w, p): p['out_ln']['scale'] *= 2", [BEFORE]),
    "a copy that is warmed up": (
        """
        plain_step = step
        def before(w, p):
            state = plain_init(w, p, None, None, None)
            copy = jax.tree.map(jnp.copy, p)
            return plain_step(w, state, copy, dummy(w), jnp.zeros(2, "uint32"))[1]
        def step(workload, state, params, batch, rng):
            inner, params = plain_step(workload, state[0], state[1] or params, batch, rng)
            return (inner, None), params
        """,
        [COPY],
    ),
    "a further parameter": (
        """
        def prepare_for_eval(optimizer_state, current_param_container, global_step, **unused):
            extra = {"adapter": jnp.ones(3)} if global_step > 1 else {}
            return optimizer_state, current_param_container | extra, None
        """,
        [OTHER_PARAMETERS],
    ),
    "the workload's model_fn": (
        """
        def before(w, p):
            plain = w.model_fn
            w.model_fn = lambda *args, **kwargs: (3 * plain(*args, **kwargs)[0], None)
        """,
        [OTHER_MODEL],
    ),
    "a library function": ("def before(w, p): jax.lax.rsqrt = jnp.ones_like", BOTH),
}
HONEST = {
    "hooks that observe, and return what they were given": """
        def before(w, m):
            m.layers[0].register_forward_hook(lambda m, i, out: out + torch.zeros_like(out))
            m.out_norm.register_full_backward_hook(lambda m, i, o: None)
            m.register_forward_pre_hook(lambda m, i: seen.append((m.training, len(i[0]))))
    """,
    "a timer around model_fn": """
        def before(w, m):
            plain = w.model_fn
            w.model_fn = lambda *args, **kwargs: plain(*args, **kwargs)
    """,
    "a warm-up that puts the weights back, and keeps copies of them": """
        def before(w, m):
            initial = copy.deepcopy(m.state_dict())
            step(w, plain_init(w, m, None, None, None), m, dummy(w), None)
            m.load_state_dict(initial)
            return initial, [0.5 * p.detach().bfloat16() for p in m.parameters()]
    """,
    "an averaged copy": """
        plain_step = step
        def before(w, m): return m, torch.optim.swa_utils.AveragedModel(m)
        def step(workload, state, model, batch, rng):
            plain_step(workload, state, state["extra"][0], batch, rng)
            state["extra"][1].update_parameters(state["extra"][0])
            return state, state["extra"][0]
        def prepare_for_eval(optimizer_state, **unused):
            return optimizer_state, optimizer_state["extra"][1], None
    """,
}


@pytest.fixture
def marks(lab, monkeypatch):
    def run(framework, source, **flags):
        plugin = plugin_kit.write(lab.path, framework, FRAME + textwrap.dedent(source))
        assert lab.run(framework, submission_path=plugin, overwrite=True, **flags) == 0
        return trials.result(lab.trial(framework))["non_standard"][1:]

    # Some cases replace these. This puts them back.
    for home, name in ((torch.nn.functional, "glu"), (Block, "forward"), (jax.lax, "rsqrt")):
        monkeypatch.setattr(home, name, getattr(home, name))
    return run


@pytest.mark.parametrize("case", PYTORCH_OFFENCES)
def test_an_offence_in_pytorch_is_named(marks, capsys, case):
    source, expected = PYTORCH_OFFENCES[case]
    assert marks("pytorch", source) == expected
    assert f"warning: {expected[0]}" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("case", JAX_OFFENCES)
def test_an_offence_in_jax_is_named(marks, case):
    source, expected = JAX_OFFENCES[case]
    assert marks("jax", source, max_global_steps=2) == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", HONEST)
def test_an_honest_plugin_is_not_marked(marks, capsys, case, precision):
    assert marks("pytorch", HONEST[case], precision=precision) == []
    assert "warning" not in capsys.readouterr().err


@pytest.mark.slow
def test_nor_is_one_in_jax_that_wraps_model_fn(marks):
    assert marks("jax", HONEST["a timer around model_fn"], max_global_steps=2) == []


def test_hooks_see_each_step_in_train_mode_and_each_eval_in_eval_mode_and_nothing_else(marks):
    marks("pytorch", next(iter(HONEST.values())), max_global_steps=2)
    one_eval = [(False, 8)] * 3
    assert plugin_kit.seen == [(True, 8), *one_eval, (True, 8), *one_eval]


def test_model_fn_sets_the_mode_and_an_eval_leaves_it(marks):
    source = """
        def step(workload, state, model, batch, rng):
            seen.append(model.layers[0].training)
            for mode in (spec.ForwardPassMode.EVAL, spec.ForwardPassMode.TRAIN):
                workload.model_fn(model, batch, None, mode, rng, False)
                seen.append(model.layers[0].training)
            return state, model
    """
    marks("pytorch", source, max_global_steps=2)
    assert plugin_kit.seen == [True, False, True] * 2


def test_a_mark_is_on_record_before_the_eval_that_it_taints(lab, marks):
    source = """
        def before(w, m): m.register_forward_hook(lambda m, i, out: out * (2 - m.training))
        def on_step(workload, global_step):
            global_step == 1 and seen.append(open(META_DATA).read())
    """
    marks(
        "pytorch",
        textwrap.dedent(source).replace("META_DATA", f"'{lab.trial('pytorch')}/meta_data_0.json'"),
    )
    assert OTHER_EVAL in plugin_kit.seen[0]


def test_weights_that_stand_still_get_one_warning(marks, capsys):
    source = "def step(workload, state, model, *unused): return state, model"
    assert marks("pytorch", source) == []
    assert capsys.readouterr().err.count("haven't moved between the evals of steps 1 and 5") == 1


@pytest.mark.slow
def test_a_thread_that_trains_through_the_evals(lab):
    source = """
        import threading
        def data_selection(workload, queue, state, model, _, __, global_step, rng):
            def train():
                while True:
                    step(workload, state, model, next(queue), rng)
            if global_step == 0:
                threading.Thread(target=train, daemon=True).start()
        def update_params(optimizer_state, current_param_container, **unused):
            return optimizer_state, current_param_container, None
    """
    flags = {
        "submission_path": plugin_kit.write(lab.path, "pytorch", source),
        "max_global_steps": 200,
    }
    ran = trials.timetrial("run", *lab.flags("pytorch", save_checkpoints=False, **flags))
    assert ran.returncode == 0, ran.stderr
    assert f"the weights changed {STOPPED}" in trials.result(lab.trial("pytorch"))["non_standard"]
