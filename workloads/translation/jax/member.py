"""The encoder-decoder as a member of its family."""

from typing import Any

import jax

from timetrial.workloads.jax import laid_out
from timetrial.workloads.jax.layers import Params, Pass
from timetrial.workloads.precision import Policy
from timetrial.workloads.translation import model as shared
from timetrial.workloads.translation.jax.network import Transformer


class Model(shared.Model, laid_out.Model):
    def apply(self, run: Pass, params: Params, batch: Any) -> jax.Array:
        return Transformer(self.shape, run, params).forward(batch)

    def evaluate(self, params: Any, state: Any, batch: Any, policy: Policy) -> Any:
        def translate(params: Params, inputs: jax.Array) -> jax.Array:
            return Transformer(self.shape, Pass(None), params).translate(inputs, self.shape.length)

        translations = self.governed(translate, policy)(params, batch["inputs"])
        return super().evaluate(params, state, batch, policy), translations
