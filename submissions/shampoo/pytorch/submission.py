"""Shampoo with Adam grafting, as in Distributed Shampoo (Shi et al., 2023), for each block of the
hidden layers' matrices. AdamW on the rest."""

import torch

from timetrial.submissions.baseline_settings import ShampooSettings
from timetrial.submissions.blocks import transformed
from timetrial.submissions.pytorch_blocks import BlockOptimizer, State, eigh
from timetrial.submissions.pytorch_recipe import from_settings


class Shampoo(BlockOptimizer):
    """A block's update has Shampoo's direction and Adam's norm. It is Adam's until roots exist."""

    derived = "inverse_roots"

    def directions(self, gradients: torch.Tensor, state: State, step: int) -> torch.Tensor:
        roots, frequency = state["inverse_roots"], self.settings.precondition_frequency
        self.add_to_factors(gradients, state)
        adam = self.adam(gradients, state, step)
        if step < frequency or not roots:
            return adam
        if step % frequency == 0:
            power = -1 / (2 * len(roots))
            self.decompose(lambda x: self._root(x, power), state["kronecker_factors"], to=roots)
        shampoo = transformed(state["mean"], roots)
        return shampoo.mul_(_norms(adam) / (_norms(shampoo) + 1e-16))

    def _root(self, factors: torch.Tensor, power: float) -> torch.Tensor:
        """Up to a multiple, which grafting undoes. So neither factors nor mean need debiasing."""
        values, vectors = eigh(factors)
        shares = values.clamp(min=0) / values[:, -1:].clamp(min=1)  # Under 1 only for zeros.
        return vectors * (shares + self.settings.ridge).pow(power)[:, None] @ vectors.mT


def _norms(blocks: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(blocks, dim=(1, 2), keepdim=True)


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_settings(ShampooSettings, Shampoo)
)
