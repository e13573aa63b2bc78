"""`compress`, which stores a model's kernels in FP8, for serving or as the base of LoRA.

Each kernel becomes a `layers.weights.Compressed` Variable that holds a `StoredKernel`. `kernels.py`
chooses the layers, and `convert` gives them the matching recipe.
"""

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
    """Stores the kernels of `model` in FP8, in place, at about one byte a value.

    Those layers then run in `recipe`, on the stored values. To keep the activations out of FP8,
    call `fp8.convert(model, None)` afterwards. `kernel[...]` still gives the real values.

    A compressed kernel is no `nnx.Param`, so it gets no gradient, and no optimizer sees it.
    Gradients flow through it to its input. It is saved, restored and sharded like any state:
    compress a model before restoring such a checkpoint into it. On a GPU each call makes a
    transposed copy of one layer's kernel for cuBLAS, so expect less memory, not faster decoding.

    Convolutions are not compressed, and a module's own Params must be converted first. A warning
    names each other kernel that is left out: one that is tied to another layer's, is under
    `nnx.SpectralNorm` or `nnx.WeightNorm`, or is not used as one plain matrix product.

    Args:
        model: Any NNX model, converted or not.
        recipe: An 8-bit recipe or its name. "current" and "delayed" store one scale for each
            kernel, layer of a stack or expert. "rowwise" stores one for each output channel,
            "block" for each 128 x 128 values, and "mxfp8" for each 32 values.
        include: The layers to compress, by default all: globs or a function, as for `convert`.
        exclude: The layers to leave as they are, in the same forms.

    Returns:
        The paths of the compressed layers.

    Raises:
        UserError: If the recipe is not an 8-bit one, no chosen layer has a kernel to compress, or a
            kernel is already compressed with other scales.

    Examples:
        >>> model = nnx.Sequential(nnx.Linear(32, 32, rngs=nnx.Rngs(0)))
        >>> model.layers[0].kernel.nbytes
        4096
        >>> fp8.compress(model, "rowwise")
        ['layers.0']
        >>> model.layers[0].kernel.nbytes  # a byte for each value, and 32 float32 scales
        1152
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
    """Returns the cast that stores a kernel in `recipe` on this device. It uses no history."""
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
