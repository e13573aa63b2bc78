"""`compress`: kernels that are stored in FP8."""

import jax
from flax import nnx

from nnx_fp8.conversion.converting import convert
from nnx_fp8.conversion.filters import Filter
from nnx_fp8.conversion.kernels import chosen_kernels
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import LayerKind
from nnx_fp8.layers.weights import Compressed, retype
from nnx_fp8.numerics import hardware
from nnx_fp8.numerics.stored import StoredKernel
from nnx_fp8.recipes import Cast, Recipe, RecipeLike, resolve


def compress(
    model: nnx.Module, recipe: RecipeLike, *, include: Filter = None, exclude: Filter = None
) -> list[str]:
    """Stores the kernels of `model` in FP8, in place, and returns their layers' paths.

    Those layers then run in `recipe`, on the stored values. Gradients flow through them to their
    inputs, but the kernels are no Params any more, so no optimizer touches them. To keep the
    activations out of FP8, call `convert(model, None)` afterwards.

    Args:
        model: Any NNX model, converted or not.
        recipe: "current" or "delayed" stores a scale for each kernel, "rowwise" for each output
            channel, and "block" or "mxfp8" for each block.
        include: Only these layers, as for `convert`.
        exclude: Not these.

    >>> model = nnx.Sequential(nnx.Linear(256, 256, rngs=nnx.Rngs(0)))
    >>> compress(model, "block")
    ['layers.0']
    >>> model.layers[0].kernel.nbytes
    65552
    """
    resolved = resolve(recipe)
    if resolved is None or resolved.cast("kernel").format == "e2m1":
        raise UserError(f"compress needs an 8-bit recipe, such as 'rowwise', not {recipe!r}.")
    cast, kernels = storage_cast(resolved), chosen_kernels(model, include, exclude)
    for path, layer in kernels.items():
        if isinstance(layer.kernel, Compressed) and layer.kernel.cast != cast:
            raise UserError(
                f"{path} is already compressed with other scales, and rounding it again would lose "
                "more. Leave it out with exclude=, or compress the original weights."
            )
    convert(model, dict.fromkeys(kernels, resolved))
    for layer in kernels.values():
        store(layer, cast)
    return list(kernels)


def storage_cast(recipe: Recipe) -> Cast:
    cast = hardware.current().adapt(recipe.cast("kernel"))
    if not cast.is_plain:
        raise UserError(
            f"The recipe {recipe.name} rotates its kernels or rounds them at random, so they "
            "cannot be stored in FP8. Compress with another recipe, such as 'rowwise'."
        )
    return cast._replace(history_len=0, margin=0)


def store(layer: LayerKind, cast: Cast) -> None:
    """Compresses one layer's kernel, and leaves its recipe alone."""
    if not isinstance(layer.kernel, Compressed):
        layer.kernel.set_raw_value(quantize_kernel(layer.kernel[...], cast, layer.axes))
        retype(layer.kernel, Compressed)
        layer.hook()


quantize_kernel = jax.jit(StoredKernel.of, static_argnums=(1, 2))
