"""BLEU, by words or, for a language without spaces, by characters."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from timetrial.datasets import vocabularies

#: With fewer characters of a script without spaces, they are only names in another language.
_LEAST_UNSPACED_SHARE = 0.01
_USUAL_ORDER = 4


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
