"""Beam search.

Shapes: B batch, W beams, T time, V vocabulary.
"""

from collections.abc import Callable

import torch

from timetrial.datasets.vocabularies import EOS
from timetrial.workloads.translation.shape import BEAMS, length_penalty

#: Gets the step's number, each beam's last token and the beam that it continues. Gives the logits.
Step = Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor]


def search(
    step: Step, rows: int, length: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's best finished translation and its score, or else its best live one."""
    live_BWT = torch.zeros(rows, BEAMS, length, dtype=torch.long, device=device)
    sums_BW = torch.full((rows, BEAMS), -torch.inf, device=device)
    sums_BW[:, 0] = 0
    best_BT, best_B = live_BWT[:, 0], sums_BW[:, 1]
    parents_BW, row = torch.zeros_like(live_BWT[..., 0]), torch.arange(rows, device=device)
    for n in range(length - 1):
        logs_BWV = step(n, live_BWT[..., n], parents_BW).float().log_softmax(-1)
        sums, places = (sums_BW[..., None] + logs_BWV).flatten(1).topk(2 * BEAMS)
        parents, tokens = places // logs_BWV.shape[-1], places % logs_BWV.shape[-1]
        extended = live_BWT[row[:, None], parents]
        extended[..., n + 1] = tokens
        finished, which = torch.where(tokens == EOS, sums / length_penalty(n + 1), -torch.inf).max(
            1
        )
        best_BT = torch.where((finished > best_B)[:, None], extended[row, which], best_BT)
        best_B = best_B.fmax(finished)
        sums_BW, kept = torch.where(tokens == EOS, -torch.inf, sums).topk(BEAMS)
        live_BWT, parents_BW = extended[row[:, None], kept], parents.gather(1, kept)
        if (best_B > sums_BW[:, 0] / length_penalty(length)).all():
            break
    has_ended = best_B > -torch.inf
    chosen_BT = torch.where(has_ended[:, None], best_BT, live_BWT[:, 0])
    return chosen_BT[:, 1:], torch.where(has_ended, best_B, sums_BW[:, 0])
