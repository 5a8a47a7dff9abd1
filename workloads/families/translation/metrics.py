"""The metrics of translations. BLEU counts words or, in a script without spaces, characters."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from timetrial.datasets import examples, references, vocabularies
from timetrial.datasets.examples import Data, Examples
from timetrial.datasets.vocabularies import EOS
from timetrial.workloads import losses
from timetrial.workloads.family import EvalOutputs
from timetrial.workloads.losses import Loss
from timetrial.workloads.model import DeviceBatch
from timetrial.workloads.spec import Tensor
from timetrial.workloads.task import Task

#: With fewer characters of a script without spaces, they are only names in another language.
_LEAST_UNSPACED_SHARE = 0.01
_USUAL_ORDER = 4
_SAMPLED_REFERENCES = 512


@dataclasses.dataclass(frozen=True)
class Bleu:
    """The defaults are sacrebleu's, and so AlgoPerf's."""

    by_characters: bool = False
    #: The longest n-gram.
    order: int = _USUAL_ORDER

    @classmethod
    def suiting(cls, references: Sequence[str]) -> "Bleu":
        """One under which exact copies of the references score 100."""
        whole = "".join(references)
        usual = cls(vocabularies.count_unspaced(whole) > _LEAST_UNSPACED_SHARE * len(whole))
        totals = usual._scored(references, references).totals
        return dataclasses.replace(usual, order=max(sum(total > 0 for total in totals), 1))

    def __call__(self, translations: Sequence[str], references: Sequence[str]) -> float:
        return self._scored(translations, references).score

    def __str__(self) -> str:
        words = "words, as sacrebleu's 13a"
        characters = "each character of a script without spaces as a word, as sacrebleu's zh"
        short = f", and n-grams of up to {self.order}, since no reference is longer"
        units = characters if self.by_characters else words
        return f"BLEU counts {units} does{short * (self.order < _USUAL_ORDER)}"

    def _scored(self, translations: Sequence[str], references: Sequence[str]) -> Any:
        import sacrebleu

        if self.by_characters:  # `zh` itself sets only Han characters apart.
            translations = [*map(vocabularies.spaced, translations)]
            references = [*map(vocabularies.spaced, references)]
        tokenizer = "zh" if self.by_characters else "13a"
        metric = sacrebleu.BLEU(force=True, tokenize=tokenizer, max_ngram_order=self.order)
        return metric.corpus_score(translations, [references])


def eval_outputs(loss: Loss, logits: Tensor, batch: DeviceBatch) -> dict[str, Tensor]:
    """The model's `decode` adds the `translations`."""
    sums = losses.sum_by_example(loss, logits, batch)
    return sums | {"references": batch["targets"]} | references.carried(batch)


def compute_metrics(task: Task, data: Data, outputs: EvalOutputs) -> dict[str, float]:
    assert data.detokenize is not None
    ours, true = (_texts(outputs[key], data.detokenize) for key in ("translations", "references"))
    is_own = task.data.source is None and data.revision > examples.LAST_SAMPLED_REVISION
    bleu = bleu_for(data.validation, data.detokenize) if is_own else Bleu()
    score = bleu(ours, references.restored(true, outputs))
    return losses.compute_metrics(outputs) | {"bleu": score}


def bleu_for(validation: Examples, text: Callable[[list[int]], str]) -> Bleu:
    batch = validation.read_fixed(examples.spread(len(validation), _SAMPLED_REFERENCES))
    return Bleu.suiting(references.restored(_texts(batch["targets"], text), batch))


def _texts(rows: np.ndarray, text: Callable[[list[int]], str]) -> list[str]:
    return [text(_sentence(row)) for row in rows.tolist()]


def _sentence(row: list[int]) -> list[int]:
    """As AlgoPerf scores it, one that never ends is only its first token."""
    return row[: row.index(EOS)] if EOS in row else row[:1]
