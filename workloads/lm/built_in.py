"""The built-in language workloads."""

from timetrial.workloads.definition import DataChoice, Definition
from timetrial.workloads.lm.shape import ModelShape

FINEWEBEDU_LM = Definition(
    name="finewebedu_lm",
    model=ModelShape(
        vocab_size=50257, width=1024, heads=8, layers=12, mlp_width=4096, context=1024
    ),
    data=DataChoice(source="finewebedu", tokenizer="gpt2"),
    target=22.2995,
    budget_sec=31_967,
    eval_period_sec=2_571,
    step_hint=72_000,
    batch_size=64,
    eval_batch_size=256,
    num_train_examples=8_749_870,
    num_validation_examples=100_000,
    num_eval_train_examples=10_000,
    reference_precision="tf32",
)

# The target, budget and eval period come from `timetrial calibrate`: see docs/workloads.md.
SOTU_LM = Definition(
    name="sotu_lm",
    model=ModelShape(vocab_size=256, width=128, heads=4, layers=2, mlp_width=512, context=128),
    data=DataChoice(
        source="sotu",
        tokenizer="bytes",
        fingerprint="71daa8063fe21a0210c9f610eacde3c37c649fb551398d259743d3cbe5f3d616",
    ),
    target=5.61,
    budget_sec=160,
    eval_period_sec=2.8,
    step_hint=400,
    batch_size=16,
    eval_batch_size=16,
    num_train_examples=85_642,
    num_validation_examples=128,
    num_eval_train_examples=16,
    reference_precision="fp32",
)
