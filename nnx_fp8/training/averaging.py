"""A moving average of a model's weights, which is evaluated and exported in their place.

With `--ema-decay`, the scripts give one to `train` as further state. `models/io/loading.py` then
loads a run's model from it.
"""

from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx

Model = TypeVar("Model", bound=nnx.Module)

PART = "weight_average"
"""The average's name in `train`'s `state`. A zoo model saved with this part loads from it."""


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
        """Moves the average towards the model's Params by the share `1 - decay`, in place."""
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
        """Pairs each averaged Variable with the model's Param of the same path."""
        own = dict(nnx.to_flat_state(self.params))
        params = nnx.to_flat_state(nnx.state(model, nnx.Param, graph=True))
        return [(own[path], param) for path, param in params]
