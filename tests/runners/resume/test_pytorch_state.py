"""Each kind of state that PyTorch plug-ins hold resumes bit for bit.

In each plug-in the state steers the weights, so a part that came back wrong would show there.
"""

import textwrap

import plugin_kit
import pytest
import resume_kit
import trials

# A case defines `start(model)`, which returns the state, and `apply(state, model)`.
FRAME = """
import collections, copy, dataclasses, enum, functools, random, threading
import numpy as np
from torch.optim import lr_scheduler

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    return start(model_params)

def backward(workload, model, batch, rng):
    logits, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
    workload.loss_fn(batch["targets"], logits)["per_example"].mean().backward()

def step(workload, state, model, batch, rng):
    model.zero_grad()
    backward(workload, model, batch, rng)
    with torch.no_grad():
        apply(state, model)
    return state, model

def descend(model, rate):
    for p in model.parameters():
        p -= float(rate) * p.grad
"""
CASES = {
    "schedulers": """
        def start(model):
            optimizer = torch.optim.NAdam(model.parameters(), 0.01)
            parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
                     lr_scheduler.CosineAnnealingLR(optimizer, 9)]
            return {"scheduler": lr_scheduler.SequentialLR(optimizer, parts, [3]),
                    "optimizer": optimizer}
        def apply(state, model):
            state["optimizer"].step()
            state["scheduler"].step()
    """,
    "a deque of host tensors behind state_dict": """
        class Queue:
            def __init__(self):
                self.items = collections.deque(maxlen=3)
            def state_dict(self):
                return dict(vars(self))
            def load_state_dict(self, saved):
                self.items.clear()
                self.items.extend(saved["items"])
        def start(model):
            return {"queue": Queue()}
        def apply(state, model):
            descend(model, 0.5)
            state["queue"].items.append([p.detach().cpu().clone() for p in model.parameters()])
            for p, *old in zip(model.parameters(), *state["queue"].items):
                p.copy_(torch.stack(old).mean(0))
    """,
    "bf16 moments in an optimizer that a wrapper loads": """
        class Lion(torch.optim.Optimizer):
            def step(self):
                for p in self.param_groups[0]["params"]:
                    m = self.state[p].setdefault("m", torch.zeros_like(p, dtype=torch.bfloat16))
                    m.mul_(0.9).add_(p.grad)
                    self.state[p]["phase"] = "warm"
                    p -= 0.1 * m
        class Wrapper:
            def __init__(self, inner):
                self.inner, self.calls = inner, 0
            def state_dict(self):
                return {"inner": self.inner.state_dict()}
            def load_state_dict(self, saved):
                self.inner.load_state_dict(saved["inner"])
        def start(model):
            optimizer = Lion(model.parameters(), {})
            return {"optimizer": optimizer, "wrapper": Wrapper(optimizer)}
        def apply(state, model):
            state["optimizer"].step()
            state["wrapper"].calls += 1
            descend(model, 0.01 * state["wrapper"].calls)
    """,
    "plain values and namedtuples that can't be pickled": """
        class Phase(enum.Enum):
            SLOW, FAST = 0.1, 0.3
        def start(model):
            point = collections.namedtuple("Point", "rate")(0.1)
            list(read := model.parameters())
            return {"count": 0, "on": False, "point": point, "first": True, "best": float("inf"),
                    "phase": Phase.SLOW, "dtype": torch.float32, "device": DEVICE,
                    "lock": threading.Lock(), "met": set(), "read": read,
                    "unread": model.parameters()}
        def apply(state, model):
            state["count"] += 1 + state.pop("first", False)
            state["on"] = not state["on"]
            state["met"].add(state["count"] % 4)
            state["point"] = collections.namedtuple("Later", "rate")(state["point"].rate * 0.9)
            with state["lock"]:
                rate = state["point"].rate * (1 + state["on"]) + len(state["met"]) / state["count"]
            rate = torch.tensor(rate * state["phase"].value, dtype=state["dtype"])
            descend(model, min(rate.to(state["device"]), state["best"]))
            state["phase"], state["dtype"] = Phase.FAST, torch.bfloat16
    """,
    "global and private random state": """
        NOISE = np.random.default_rng(1)
        def start(model):
            return {"torch": torch.Generator().manual_seed(1), "numpy": NOISE,
                    "python": random.Random(1), "table": np.zeros((40, 40), order="F")}
        def apply(state, model):
            state["table"] += np.random.normal()
            draws = (random.random(), state["table"][0, 1], torch.rand(()), NOISE.random(),
                     torch.rand((), generator=state["torch"]), state["python"].random())
            descend(model, 0.02 * sum(map(float, draws)))
    """,
    "blocks and typed views of one buffer, with a state_dict that refuses": """
        @dataclasses.dataclass(slots=True)
        class Block:
            weights: torch.Tensor
            factor: torch.Tensor
            root: torch.Tensor | None = None
        class Shampoo(torch.optim.Optimizer):
            def __init__(self, params):
                super().__init__(params, {})
                self.matrices = [p for p in self.param_groups[0]["params"] if p.shape == (16, 16)]
                self.buffer = torch.zeros(2 * 8 * 8 * 4, dtype=torch.int8)
                factors = self.buffer.view(torch.float32).view(2, 8, 8)
                self.blocks = tuple(map(Block, self.matrices[0].detach().chunk(2), factors))
            def step(self):
                self.buffer.view(torch.float32).mul_(0.9)
                for block, g in zip(self.blocks, self.matrices[0].grad.chunk(2)):
                    block.factor += g @ g.T
                    if block.root is None:
                        block.root = torch.linalg.inv(block.factor + torch.eye(8))
                    block.weights -= (block.root + 1e3 * block.factor) @ g
            def state_dict(self):
                raise NotImplementedError
        def start(model):
            return {"optimizer": Shampoo(model.parameters())}
        def apply(state, model):
            state["optimizer"].step()
    """,
    "parameters that move into a flat buffer": """
        def start(model):
            return {}
        def apply(state, model):
            if not state:
                flat = torch.cat([p.flatten() for p in model.parameters()])
                state["both"] = torch.stack([flat, 0 * flat])
                sizes = [p.numel() for p in model.parameters()]
                for p, part in zip(model.parameters(), state["both"][0].split(sizes)):
                    p.data = part.view_as(p)
            state["both"][1] += torch.cat([p.grad.flatten() for p in model.parameters()])
            state["both"][0] -= 0.1 * state["both"][1]
    """,
    "phases that take turns, and optimizers made on the way": """
        @dataclasses.dataclass(frozen=True)
        class Phase:
            rate: float
        PHASES = [Phase(0.1), Phase(0.2), Phase(0.4)]
        def restart(model, rate):
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
            return optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: rate / (1 + step))
        def start(model):
            both = [torch.optim.SGD(model.parameters(), 0.1, momentum=m) for m in (0.5, 0.9)]
            return {"now": both[0], "both": both, "phase": PHASES[0], "count": 0,
                    "late": restart(model, 0.1)}
        def apply(state, model):
            state["now"].step()
            descend(model, state["phase"].rate)
            for part in state["late"]:
                part.step()
            state["count"] += 1
            state["now"] = state["both"][state["count"] % 2]
            state["phase"] = PHASES[state["count"] % 3]
            if state["count"] % 4 == 0:
                state["late"] = restart(model, 1 / state["count"])
    """,
    "closures and partials": """
        def start(model):
            count, total = 0, torch.zeros(())
            def rate(scale):
                nonlocal count
                count += 1
                return scale * count + total.add_(0.01)
            return {"rate": functools.partial(rate, 0.01)}
        def apply(state, model):
            descend(model, state["rate"]())
    """,
    "state that only state_dict can reach": """
        class Rates:
            def __init__(self):
                self.load_state_dict({"drawn": 0})
            def state_dict(self):
                return {"drawn": self.drawn}
            def load_state_dict(self, saved):
                self.drawn = saved["drawn"]
                self.source = (1 / n for n in range(2 + self.drawn, 99))
        def start(model):
            return {"rates": Rates()}
        def apply(state, model):
            state["rates"].drawn += 1
            descend(model, next(state["rates"].source))
    """,
    "tensors kept by id, address and name of id, with no state_dict": """
        def start(model):
            return {"decayed": {id(p) for p in model.parameters() if p.ndim > 1}}
        def apply(state, model):
            for p in model.parameters():
                p *= 1 - 0.1 * (id(p) in state["decayed"])
                for key in (id(p), ("at", p.data_ptr()), f"p{id(p)}_mean"):
                    p -= 0.02 * state.setdefault(key, torch.zeros_like(p)).mul_(0.9).add_(p.grad)
    """,
    "keys that only load_state_dict can make, over bf16 tensors that it casts": """
        class Momentum:
            def __init__(self, model):
                self.params, self.by_key = list(model.parameters()), {}
            def state_dict(self):
                return [self.by_key[hex(id(p))] for p in self.params]
            def load_state_dict(self, saved):
                pairs = reversed(list(zip(self.params, saved)))
                self.by_key = {hex(id(p)): {"m": each["m"].float()} for p, each in pairs}
        def start(model):
            return {"momentum": Momentum(model)}
        def apply(state, model):
            for p in model.parameters():
                fresh = {"m": torch.zeros_like(p, dtype=torch.bfloat16)}
                p -= 0.1 * state["momentum"].by_key.setdefault(hex(id(p)), fresh)["m"].add_(p.grad)
    """,
    "an object that load_state_dict builds, which a generator and an alias hold": """
        class Schedule:
            def __init__(self):
                self.load_state_dict([1])
            def state_dict(self):
                return list(self.counts)
            def load_state_dict(self, saved):
                self.counts = counts = list(saved)
                self.rates = (1 / counts[0] for _ in range(99))
        def start(model):
            schedule = Schedule()
            return {"schedule": schedule, "alias": (schedule.counts,)}
        def apply(state, model):
            state["alias"][0][0] += 1
            descend(model, next(state["schedule"].rates))
    """,
    "an optimizer's group that a hook holds, and a global behind a state_dict": """
        COUNT = 1
        class Counter:
            def state_dict(self):
                return COUNT
            def load_state_dict(self, saved):
                global COUNT
                COUNT = saved
        def start(model):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            group = optimizer.param_groups[0]
            model.out_norm.weight.register_hook(lambda g: group.update(lr=1 / COUNT))
            return {"optimizer": optimizer, "counter": Counter()}
        def apply(state, model):
            global COUNT
            COUNT += 1
            state["optimizer"].step()
    """,
    "gradients that accumulate, and values hung on parameters": """
        def start(model):
            return {"count": 0}
        def step(workload, state, model, batch, rng):
            backward(workload, model, batch, rng)
            state["count"] += 1
            model.out_norm.weight.requires_grad = state["count"] < 5
            with torch.no_grad():
                for p in (p for p in model.parameters() if p.grad is not None):
                    p.curvature = getattr(p, "curvature", 1.0) + p.grad**2
                    p -= 0.1 * p.grad / p.curvature
            if state["count"] % 3 == 0:
                model.zero_grad()
            return state, model
    """,
    "an averaged copy that is evaluated in the model's place": """
        def start(model):
            return {"optimizer": torch.optim.Adam(model.parameters(), 0.01), "trained": model,
                    "average": torch.optim.swa_utils.AveragedModel(model)}
        plain_step = step
        def step(workload, state, model, batch, rng):
            return plain_step(workload, state, state["trained"], batch, rng)
        def apply(state, model):
            state["optimizer"].step()
            state["average"].update_parameters(model)
        def prepare_for_eval(optimizer_state, model_state, **unused):
            return optimizer_state, optimizer_state["average"], model_state
    """,
    "many batches in a step, and past evals": """
        def start(model):
            return {}
        def data_selection(workload, input_queue, *unused):
            return input_queue
        def update_params(workload, current_param_container, batch, global_step, eval_results,
                          optimizer_state, rng, **unused):
            model = current_param_container
            for _ in range(1 + global_step % 3):
                model.zero_grad()
                backward(workload, model, next(batch), rng)
                with torch.no_grad():
                    descend(model, 1 / (1 + sum(row["validation/loss"] for _, row in eval_results)))
            return optimizer_state, model, None
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_the_state_resumes_bit_for_bit(lab, case, capsys):
    source = FRAME + textwrap.dedent(CASES[case])
    plugin = plugin_kit.write(lab.path, "pytorch", source)
    resume_kit.assert_resumes_exactly(lab, "pytorch", submission_path=plugin)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("baseline", ["adamw", "nadamw", "muon", "schedule_free_adamw"])
def test_each_baseline_resumes_bit_for_bit(lab, baseline):
    resume_kit.assert_resumes_exactly(lab, "pytorch", submission_path=baseline, precision="bf16")


OUT_OF_REACH = {
    "the global RATES of plugin.py": """
        RATES = iter(range(2, 99))
        def apply(state, model):
            descend(model, 1 / next(RATES))
    """,
    "the global Own of plugin.py": """
        class Own:
            total = torch.ones(())
        def apply(state, model):
            descend(model, 1 / Own.total.add_(1))
    """,
    "Own.rates": """
        class Own:
            def __init__(self):
                self.rates = (1 / n for n in range(2, 99))
            def state_dict(self): return {}
            def load_state_dict(self, saved): pass
        def apply(state, model):
            descend(model, next(state["own"].rates))
        def start(model):
            return {"own": Own()}
    """,
    "Own, whose load_state_dict raised KeyError": """
        class Own:
            def state_dict(self): return {}
            def load_state_dict(self, saved): saved["absent"]
        def apply(state, model):
            descend(model, 0.1)
        def start(model):
            return {"own": Own()}
    """,
    "the weights, which a load_state_dict changed": """
        class Own:
            def __init__(self, model): self.model = model
            def state_dict(self): return {}
            def load_state_dict(self, saved): self.model.out_norm.weight.data *= 2
        def apply(state, model):
            descend(model, 0.1)
        def start(model):
            return {"own": Own(model)}
    """,
}


@pytest.mark.parametrize("part", OUT_OF_REACH)
def test_state_that_does_not_come_back_marks_the_resumed_run(lab, part):
    """Also the control for the tests above."""
    source = FRAME + "def start(model): return {}" + textwrap.dedent(OUT_OF_REACH[part])
    plugin, trial = plugin_kit.write(lab.path, "pytorch", source), lab.trial("pytorch")
    assert lab.run("pytorch", submission_path=plugin) == 0
    assert trials.result(trial)["non_standard"][1:] == []
    unbroken = resume_kit.ending(trial)
    resume_kit.rewind(trial, 5)
    assert lab.run("pytorch", submission_path=plugin, resume_last_run=True) == 0
    assert trials.result(trial)["non_standard"][1:] == [f"a resume didn't restore {part}"]
    assert (resume_kit.ending(trial)[1] == unbroken[1]) == ("raised" in part)


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("(n for n in range(9))", "optimizer_state['extra'][0], a generator"),
        ("threading.Lock()", "[0], a lock"),
        ("functools.reduce(lambda inner, _: [inner], range(200), 0)", "nested more than 100 deep"),
    ],
)
def test_state_that_cannot_be_saved_is_named_at_the_first_save(lab, capsys, value, named):
    source = f"""
        def start(model):
            return {{}}
        def apply(state, model):
            state["extra"] = [{value}]
    """
    plugin = plugin_kit.write(lab.path, "pytorch", FRAME + textwrap.dedent(source))
    assert lab.run("pytorch", submission_path=plugin) == 2
    error = capsys.readouterr().err
    assert named in error
    assert "--nosave_checkpoints" in error
    assert [row["global_step"] for row in resume_kit.rows(lab.trial("pytorch"))] == ["1"]
    assert lab.run("pytorch", submission_path=plugin, overwrite=True, save_checkpoints=False) == 0


def test_such_state_later_on_costs_its_checkpoints_and_not_the_run(lab, capsys):
    source = """
        def start(model):
            return {"count": 0}
        def apply(state, model):
            state["count"] += 1
            state["extra"] = (n for n in range(9)) if state["count"] == 5 else None
    """
    plugin = plugin_kit.write(lab.path, "pytorch", FRAME + textwrap.dedent(source))
    assert lab.run("pytorch", submission_path=plugin) == 0
    assert "step 5 has no checkpoint: optimizer_state['extra']" in capsys.readouterr().err
    assert resume_kit.steps(lab.trial("pytorch")) == [1, 10]


def test_checkpoints_do_not_keep_replaced_state_in_memory(lab):
    source = """
        import weakref
        def start(model):
            state = {"moments": [torch.zeros(3)]}
            start.first = weakref.ref(state["moments"][0])
            return state
        def apply(state, model):
            state["moments"] = [state["moments"][0] + 1]
            seen.append(start.first() is None)
    """
    plugin = plugin_kit.write(lab.path, "pytorch", FRAME + textwrap.dedent(source))
    assert lab.run("pytorch", submission_path=plugin, max_global_steps=2) == 0
    assert lab.run("pytorch", submission_path=plugin, max_global_steps=3, resume_last_run=True) == 0
    assert plugin_kit.seen[1:] == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_gpu_resumes_bit_for_bit_with_deterministic_kernels(lab, precision):
    flags = {"precision": precision, "deterministic": True, "submission_path": "muon"}
    flags["torch_compile"] = True
    resume_kit.assert_resumes_exactly(lab, "pytorch", from_steps=[5], **flags)
