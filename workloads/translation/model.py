"""The masks and the scores of a translation model, which are the same lines in both frameworks."""

from typing import Any

from timetrial.datasets import references
from timetrial.workloads import laid_out


def visible(batch: Any, queries: str, keys: str) -> Any:
    """Which keys each query may see, as (B, 1, T, S): the real ones of its own sentence."""
    seen = (batch[queries] > 0)[:, :, None] & (batch[keys] > 0)[:, None]
    if (segments := batch.get(f"{queries}_segmentation")) is not None:
        seen = seen & (segments[:, :, None] == batch[f"{keys}_segmentation"][:, None])
    return seen[:, None]


class Model(laid_out.Model):
    recomputes = True

    def scores(self, outputs: Any, batch: Any) -> dict[str, Any]:
        logits, translations = outputs
        texts = {"translations": translations, "references": batch["targets"]}
        return super().scores(logits, batch) | texts | references.carried(batch)
