"""A moving average of a model's weights, which is scored and exported in their place."""

from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx

Model = TypeVar("Model", bound=nnx.Module)

PART = "weight_average"
"""Its name in `train`'s `state`. A zoo model that was saved with this part loads from it."""


class WeightAverage(nnx.Pytree):
    """The exponential average of a model's Params, in float32 whatever their dtype.

    As in timm, the first update copies the weights, so nothing of the initial ones stays in it.
    """

    def __init__(self, model: nnx.Module) -> None:
        def widened(_: Any, param: nnx.Variable) -> nnx.Variable:
            return param.replace(jnp.array(param[...], jnp.float32))

        self.params = nnx.data(nnx.map_state(widened, nnx.state(model, nnx.Param, graph=True)))
        self.updates = nnx.Variable(jnp.zeros((), jnp.int32))

    def update(self, model: nnx.Module, decay: float) -> None:
        for own, param in self._pairs(model):
            new = param[...].astype(jnp.float32)
            moved = own[...] + (1 - decay) * (new - own[...])
            own.set_value(jnp.where(self.updates[...] > 0, moved, new))
        self.updates.set_value(self.updates[...] + 1)

    def into(self, model: Model) -> Model:
        """Replaces the model's Params by the average, and returns the model."""
        for own, param in self._pairs(model):
            param.set_value(own[...].astype(param.dtype))
        return model

    def _pairs(self, model: nnx.Module) -> list[tuple[Any, Any]]:
        own = dict(nnx.to_flat_state(self.params))
        params = nnx.to_flat_state(nnx.state(model, nnx.Param, graph=True))
        return [(own[path], param) for path, param in params]
