"""Judges the replies of the timed test against the uncached model in fp32.

The reference reads a prompt and the reply that was served, and scores each token of the reply given
those before it. So one near-tie that falls the other way counts once, and not for the whole rest.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from timetrial.benchmarks.infer.loadgen_logs import Logs, Reply

_TOKENS_TO_JUDGE = 2**15
_MOST_REPLIES = 512
# The two rates that give the mean token count are logged to six digits.
_LOG_ROUNDING = 2e-5


@dataclasses.dataclass(frozen=True)
class Threshold:
    #: A token agrees if its shortfall is at most this.
    tolerance: float
    #: The share of tokens that must agree.
    agreement: float


# How often near-ties occur depends on the model, and how near they must be to flip depends on the
# mode. So the bound is on the latter. docs/inference.md has the measurements.
THRESHOLDS = {
    "fp32": Threshold(tolerance=1e-4, agreement=1.0),
    "tf32": Threshold(tolerance=4e-3, agreement=0.999),
    "bf16": Threshold(tolerance=3e-2, agreement=0.999),
}


@dataclasses.dataclass(frozen=True)
class Accuracy:
    threshold: Threshold
    replies: int
    tokens: int
    agreement: float | None
    #: The share that are the reference's very choice.
    exact_agreement: float | None
    largest_shortfall: float | None
    token_counts_true: bool
    #: None where LoadGen takes no first tokens.
    first_tokens_true: bool | None

    def failures(self) -> list[str]:
        found = []
        if self.agreement is None:
            found.append("LoadGen logged no whole reply, so the accuracy is unknown.")
        elif self.agreement < self.threshold.agreement:
            found.append(
                f"{self.agreement:.3%} of the tokens agree with the fp32 reference, under the "
                f"threshold of {self.threshold.agreement:.1%}."
            )
        if not self.token_counts_true:
            found.append("the token counts reported to LoadGen are not the replies' lengths.")
        if self.first_tokens_true is False:
            found.append("a first token reported to LoadGen is not the start of its reply.")
        return found


def replies_to_judge(reply_length: int) -> int:
    return min(_MOST_REPLIES, math.ceil(_TOKENS_TO_JUDGE / reply_length))


def shortfalls(
    reference_logits: Callable[[np.ndarray], np.ndarray], prompt: np.ndarray, reply_R: np.ndarray
) -> np.ndarray:
    """How far each token's logit is under the best one, over the largest logit's magnitude.

    That is the scale of rounding errors, in a barely trained model as in a confident one.
    """
    logits_RV = reference_logits(np.concatenate((prompt, reply_R[:-1])))[len(prompt) - 1 :]
    best_R, chosen_R = logits_RV.max(-1), logits_RV[np.arange(len(reply_R)), reply_R]
    scale_R = np.maximum(best_R, -logits_RV.min(-1))
    return (best_R - chosen_R) / np.maximum(scale_R, np.finfo(np.float32).tiny)


def judge(
    logs: Logs,
    pool: Sequence[np.ndarray],
    reply_length: int,
    mode: str,
    reference_logits: Callable[[np.ndarray], np.ndarray],
) -> Accuracy:
    threshold = THRESHOLDS[mode]
    whole = [reply for reply in logs.replies if len(reply.tokens) == reply_length]
    scores = np.ravel([shortfalls(reference_logits, pool[r.index], r.tokens) for r in whole])
    return Accuracy(
        threshold=threshold,
        replies=len(whole),
        tokens=len(scores),
        # A NaN compares false, and so disagrees.
        agreement=float(np.mean(scores <= threshold.tolerance)) if whole else None,
        exact_agreement=float(np.mean(scores == 0)) if whole else None,
        largest_shortfall=float(scores.max()) if whole else None,
        token_counts_true=(
            all(r.token_count == len(r.tokens) == reply_length for r in logs.replies)
            and math.isclose(logs.tokens_per_sample, reply_length, rel_tol=_LOG_ROUNDING)
        ),
        first_tokens_true=_first_tokens_true(logs.replies),
    )


def _first_tokens_true(replies: list[Reply]) -> bool | None:
    checks = [
        np.array_equal(reply.first_token, reply.tokens[:1])
        for reply in replies
        if reply.first_token is not None
    ]
    return all(checks) if checks else None
