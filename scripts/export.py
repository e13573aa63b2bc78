"""`nnx-fp8 export`: writes a model as a Hugging Face folder, or its adapters for PEFT.

`models/io/exporting.py` does the writing. For FP8, this script also reports how far the rounded
weights move the loss.
"""

import dataclasses
from typing import Literal

from nnx_fp8.errors import show
from nnx_fp8.models.config import ExportFormat, GPTConfig
from nnx_fp8.scripts.common import arguments
from nnx_fp8.scripts.common.help_pages import Help


def export_model(
    model: arguments.ModelName,
    out: str,
    format: ExportFormat = "float32",
    data: str | None = None,
    batches: int = 8,
    base: str | None = None,
    scales: Literal["auto", "block", "channel"] = "auto",
) -> None:
    """Writes a model as a folder that transformers loads, or its adapters for PEFT.

    Args:
        model: A run's folder (RUN, RUN@best or RUN@STEP), or a Hugging Face name or folder.
        out: The folder to write, which may be in a bucket. It must not exist yet, or be empty.
        format: The dtype in which to store the weights, or peft for a LoRA run's adapters alone.
            The other formats merge the adapters into the weights. fp8 is for language models.
        data: For fp8, the text on which to report the change in loss. By default, the run's own
            held-out data.
        batches: For fp8, how many batches of 4 sequences to measure that change on.
        base: For peft, the Hugging Face model that the adapters are to be loaded onto. For the
            other formats and a model that also reads images, the model to copy the vision tower
            from. By default, the one that the run started from.
        scales: For fp8, whether each 128x128 block of a kernel has a scale, or each output channel.
            Channels let a server use more tensor-parallel sizes. auto takes blocks where 128
            divides every side, unless the weights have other scales already.
    """
    from nnx_fp8.data import remote
    from nnx_fp8.models import open_source, weights
    from nnx_fp8.models.card import Card
    from nnx_fp8.models.hf import peft
    from nnx_fp8.models.io import evaluation, exporting
    from nnx_fp8.models.io.loading import NO_TOKENIZER, RunSource

    source = open_source(model)
    card = Card(source.config, None, {}, origin=source.origin)
    card = source.card if isinstance(source, RunSource) else card
    last = peft.CONFIG if format == "peft" else "config.json"
    with remote.uploading(out, last) as folder:
        exporting.check_export(source.config, folder, format, base, scales, source.origin)
        is_gpt = isinstance(source.config, GPTConfig)
        tokenizer = source.tokenizer if is_gpt and source.has_tokenizer else None
        text = None
        if format == "fp8" and (tokenizer or data):
            text = evaluation.held_out_batches(source, data, batch_size=4, max_batches=batches)
        exported = exporting.write(
            card, source.weights(), folder, format, tokenizer, source.images, base, scales
        )
        show(str(exported).replace(str(folder), out, 1))
        if is_gpt and tokenizer is None:
            show(f"The folder has no tokenizer, as {model} has none. {NO_TOKENIZER}")
        if text is not None:
            layout = {
                "dtype": "float32",
                "param_dtype": "float32",
                "scan_layers": source.config.can_scan,
            }
            loaded = weights.blank_model(dataclasses.replace(source.config, **layout), None)
            loaded.eval()
            weights.set_weights(loaded, source.weights())
            before = evaluation.evaluate(loaded, text)
            weights.set_weights(loaded, exported.weights)
            after = evaluation.evaluate(loaded, text)
            show(
                f"Loss on {before['count']:,.0f} tokens of {data or source.data_name}: "
                f"{before['loss']:.4f} before, {after['loss']:.4f} with the exported weights "
                f"({after['loss'] - before['loss']:+.4f}). Activations were not quantized for this."
            )


HELP = Help(
    examples="""
    # Write a run's latest weights
    nnx-fp8 export runs/gpt --out my-gpt
    # Write its best ones, in bfloat16
    nnx-fp8 export runs/gpt@best --out my-best-gpt --format bfloat16
    """,
    common=("model", "out", "format"),
)
main = arguments.command(export_model, HELP, tidies_up=True)

if __name__ == "__main__":
    main()
