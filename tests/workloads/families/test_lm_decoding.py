"""The cached decoders against the training model, and the accuracy check against their faults."""

import dataclasses
import importlib

import numpy as np
import pytest
from models import SMALL, reference_weights
from trials import FRAMEWORKS, SLOW_IN_JAX

from timetrial.benchmarks.infer import accuracy
from timetrial.benchmarks.infer.engine import Engine, Lengths, Request
from timetrial.workloads.execution import Execution
from timetrial.workloads.families.lm.workload import FINEWEBEDU_LM, SOTU_LM
from timetrial.workloads.precision import EVAL_MODES


class Served:
    """By default with weights under which every position has a say in the next token."""

    def __init__(self, framework, shape=SMALL, weights=None):
        self.decoding = importlib.import_module(
            f"timetrial.workloads.families.lm.{framework}_decoding"
        )
        self.task = dataclasses.replace(SOTU_LM, config=shape)
        self.weights = dict(weights or reference_weights(shape, seed=0))
        self.lengths = Lengths.of(shape.context)

    def workload(self, mode, **execution):
        execution = Execution(mode, torch_compile=False, **execution)
        return self.decoding.workload_on_one_device(self.task, execution)

    def cached(self, mode, slots, platform=None):
        workload = self.workload(mode)
        workload.platform = platform or workload.platform
        return self.decoding.Cached(workload, self.weights, slots)

    def reference(self):
        return self.decoding.Uncached(self.workload("fp32", attention="reference"), self.weights)

    def prompts(self, count, shortest=1):
        random = np.random.RandomState(0)
        sizes = random.randint(shortest, self.lengths.longest_prompt + 1, count)
        return [random.randint(0, self.task.config.vocab_size, size) for size in sizes]

    def shortfalls(self, decoder, slots, prompts):
        replies = Engine(decoder, self.lengths, slots, always_full=True).generate(prompts)
        logits = self.reference().logits
        pairs = zip(prompts, replies, strict=True)
        return np.ravel([accuracy.shortfalls(logits, *pair) for pair in pairs])


def passes(shortfalls, mode):
    threshold = accuracy.THRESHOLDS[mode]
    return np.mean(shortfalls <= threshold.tolerance) >= threshold.agreement


def advance(engine):
    ids, replies = engine.advance()
    return dict(zip(ids, replies.tolist(), strict=True))


def check_cached_equals_uncached(framework):
    served = Served(framework)
    sizes = (12, 1, 7, 2, 11, 3, 12, 1, 5)
    prompts = [np.random.RandomState(n).randint(0, 251, size) for n, size in enumerate(sizes)]
    engine, replies = Engine(served.cached("fp32", slots=3), served.lengths, 3), {}
    # Two start together. The rest join replies in progress, and take over slots that were used.
    engine.waiting.extend(Request(n, prompts[n]) for n in (0, 1))
    for _ in range(5):
        replies |= advance(engine)
    engine.waiting.extend(Request(n, prompts[n]) for n in range(2, len(prompts)))
    while not engine.is_idle:
        replies |= advance(engine)
    together = engine.generate(prompts[:3]).tolist()  # In one prefill, at lengths 12, 1 and 7.

    reference, expected = served.reference(), {}
    for number, sequence in enumerate(prompts):
        for _ in range(served.lengths.reply):
            sequence = np.append(sequence, reference.next_token(sequence))
        expected[number] = sequence[sizes[number] :].tolist()
    assert replies == expected
    assert together == [expected[n] for n in range(3)]
    assert len(np.unique(list(expected.values()))) > 20


@pytest.mark.parametrize("framework", SLOW_IN_JAX)
@pytest.mark.usefixtures("quick_compiles")
def test_cached_decoding_equals_uncached_with_unequal_prompts_in_one_batch(framework):
    check_cached_equals_uncached(framework)


@pytest.mark.gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_cached_decoding_equals_uncached_on_a_gpu(framework):
    check_cached_equals_uncached(framework)


@pytest.mark.gpu
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("mode", EVAL_MODES)
def test_each_mode_meets_its_threshold_on_a_gpu(framework, mode):
    served = Served(framework, dataclasses.replace(FINEWEBEDU_LM.config, layers=2, context=256))
    assert passes(served.shortfalls(served.cached(mode, 16), 16, served.prompts(32)), mode)


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("mode", "platform"),
    # An accelerator's layout has a padded head and a cache held in bf16.
    [("tf32", "cpu"), ("bf16", "cpu"), ("bf16", "gpu")],
)
def test_reduced_modes_meet_their_thresholds_and_are_not_fp32(framework, mode, platform):
    served = Served(framework)
    prompts = served.prompts(256 if mode == "bf16" else 1024, shortest=10)
    shortfalls = served.shortfalls(served.cached(mode, 64, platform), 64, prompts)
    assert passes(shortfalls, mode)
    assert shortfalls.max() > 0
    if mode == "bf16":
        assert not passes(shortfalls, "fp32")


@pytest.mark.parametrize("mode", EVAL_MODES)
def test_an_untrained_model_meets_the_thresholds(mode):
    served = Served("pytorch", weights=SMALL.param_spec().initial_weights([1, 2]))
    assert passes(served.shortfalls(served.cached(mode, 64), 64, served.prompts(128)), mode)


def test_the_threshold_holds_where_a_large_vocabulary_makes_near_ties_common():
    shape = dataclasses.replace(FINEWEBEDU_LM.config, width=64, heads=2, mlp_width=64, context=32)
    served = Served("pytorch", shape)  # finewebedu_lm's vocabulary and depth.
    shortfalls = served.shortfalls(served.cached("bf16", 64), 64, served.prompts(64))
    assert np.mean(shortfalls == 0) < accuracy.THRESHOLDS["bf16"].agreement
    assert passes(shortfalls, "bf16")


@dataclasses.dataclass
class Faulty:
    decoder: object
    fault: str

    def prefill(self, slots, tokens, lengths):
        if self.fault == "prompt in another slot":
            slots = np.roll(slots, 1)
        first_tokens = self.decoder.prefill(slots, tokens, lengths)
        if self.fault == "one layer's prompt not cached":
            self.decoder._values[-1, slots] = 0
        if self.fault == "first token read from the padding":
            return self.decoder.prefill(slots, tokens, np.full_like(lengths, tokens.shape[1]))
        return first_tokens

    def step(self, tokens, positions):
        if self.fault == "position one short":
            positions = positions - 1
        if self.fault == "position wraps near the end":
            positions = positions % (SMALL.context - 3)
        return self.decoder.step(tokens, positions)


@pytest.mark.parametrize(
    "fault",
    [
        "prompt in another slot",
        "one layer's prompt not cached",
        "first token read from the padding",
        "position one short",
        "position wraps near the end",
    ],
)
def test_the_loosest_threshold_catches_a_cache_bug(fault):
    served = Served("pytorch")
    decoder = Faulty(served.cached("bf16", 64), fault)
    assert not passes(served.shortfalls(decoder, 64, served.prompts(128)), "bf16")
