"""SOAP (Vyas et al., 2024): Adam in the eigenbases of Shampoo's factors, for each block of the
hidden layers' matrices. AdamW on the rest."""

import torch

from timetrial.submissions.baseline_settings import SoapSettings
from timetrial.submissions.blocks import transformed
from timetrial.submissions.pytorch_blocks import BlockOptimizer, State, eigh
from timetrial.submissions.pytorch_recipe import from_settings


class Soap(BlockOptimizer):
    """Both moments are kept in the eigenbases. The first gradient only gives the first bases."""

    derived = "eigenbases"

    def directions(self, gradients: torch.Tensor, state: State, step: int) -> torch.Tensor:
        bases, step = state["eigenbases"], step - 1
        self.add_to_factors(gradients, state)
        if step == 0:
            self.decompose(lambda x: eigh(x)[1].flip(2), state["kronecker_factors"], to=bases)
            return torch.zeros_like(gradients)
        rotated = self.adam(transformed(gradients, bases), state, step)
        directions = transformed(rotated, bases, backwards=True)
        if step % self.settings.precondition_frequency == 0:
            self._refresh(state)
        return directions

    def _refresh(self, state: State) -> None:
        """One step of power iteration, on the vectors in the order of their eigenvalues."""
        bases, products = state["eigenbases"], {}
        mean = transformed(state["mean"], bases, backwards=True)
        for axis, factors in state["kronecker_factors"].items():
            product = factors @ bases[axis]
            order = (bases[axis] * product).sum(1).argsort(dim=1, descending=True, stable=True)
            products[axis] = product.take_along_dim(order[:, None], 2)
            state["square"].copy_(state["square"].take_along_dim(order.unsqueeze(3 - axis), axis))
        self.decompose(lambda x: torch.linalg.qr(x).Q, products, to=bases)
        state["mean"].copy_(transformed(mean, bases))
        # Not in the paper: after sparse gradients, the mean may turn to where the square is zero,
        # and be divided by epsilon alone. So the square counts the mean as one gradient at least.
        state["square"].clamp_(min=(1 - self.settings.beta2) * state["mean"] ** 2)


get_batch_size, init_optimizer_state, data_selection, update_params, prepare_for_eval = (
    from_settings(SoapSettings, Soap)
)
