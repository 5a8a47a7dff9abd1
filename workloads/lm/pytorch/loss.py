"""Cross-entropy in fp32, whatever the logits' dtype."""

import torch
import torch.nn.functional as F


def token_losses(
    logits_BTV: torch.Tensor, targets_BT: torch.Tensor, label_smoothing: float = 0.0
) -> torch.Tensor:
    """Compiled, this upcasts on the fly and never holds fp32 logits."""
    losses = F.cross_entropy(
        logits_BTV.float().flatten(0, -2),
        targets_BT.flatten().long(),
        reduction="none",
        label_smoothing=label_smoothing,
    )
    return losses.view(targets_BT.shape)
