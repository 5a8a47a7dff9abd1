"""The graph network's loss and scores, which are the same lines in both frameworks."""

from typing import Any

from timetrial.workloads import laid_out


class Model(laid_out.Model):
    """Its `loss_type` is AlgoPerf's, which names the softmax."""

    loss = "binary_cross_entropy"
    #: How many devices' shares a batch on this process's devices joins.
    shares = 1

    def losses(self, outputs: Any, targets: Any, label_smoothing: Any) -> tuple[Any, None]:
        smoothed = (1 - label_smoothing) * targets + label_smoothing / targets.shape[-1]
        return super().losses(outputs, smoothed, 0.0)[0], None

    def scores(self, outputs: Any, batch: Any) -> dict[str, Any]:
        targets, weights = batch["targets"], batch["weights"]
        losses = self.losses(outputs, targets, 0.0)[0] * weights

        def without_padding(rows: Any) -> Any:
            width = rows.shape[-1]
            return rows.reshape(self.shares, -1, width)[:, :-1].reshape(-1, width)

        scores = {"loss": losses, "logits": outputs, "targets": targets, "weights": weights}
        return {key: without_padding(rows) for key, rows in scores.items()}
