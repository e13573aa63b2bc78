"""`nnx-fp8 diagnose`: finds the layers that FP8 hurts, and prints the flags that spare them.

It runs `fp8.diagnose` on one batch with the training script's own loss, and turns the report's
proposal into --recipe and --exclude.
"""

import dataclasses
import shlex
from collections.abc import Collection

from nnx_fp8.errors import UserError, show
from nnx_fp8.recipes import Recipe, resolve
from nnx_fp8.scripts.common import arguments, help_pages
from nnx_fp8.scripts.common.help_pages import Help


def diagnose_model(
    model: arguments.ModelName,
    data: str | None = None,
    recipe: str | None = None,
    context: int | None = None,
    batch_size: int = 8,
    encoding: str | None = None,
    text_field: str | None = None,
) -> None:
    """Measures what FP8 does to each layer in one training step, and prints the flags to use.

    Args:
        model: A run's folder (RUN, RUN@best or RUN@STEP), or a Hugging Face name or folder.
        data: Text or images, whose first batch is used. By default, the run's own held-out data.
        recipe: Judge every layer under this recipe. By default each keeps the run's own, and a
            model without FP8 is judged under delayed.
        context: The tokens in each sequence that the text is cut into. By default the model's
            context, up to 1,024.
        batch_size: Sequences or images in the batch.
        encoding: The encoding of text files that have no byte order mark. By default, UTF-8.
        text_field: The JSON Lines field or CSV column that holds the text. By default, "text".
    """
    import nnx_fp8 as fp8
    from nnx_fp8.models import GPTConfig, open_source
    from nnx_fp8.models.io import evaluation
    from nnx_fp8.scripts.common.job import job_of

    if recipe is not None and resolve(recipe) is None:
        raise UserError("--recipe none leaves nothing to diagnose. Name an FP8 recipe.")
    source = open_source(model)
    (batch,) = evaluation.held_out_batches(
        source,
        data,
        batch_size=batch_size,
        max_batches=1,
        context=context,
        encoding=encoding,
        text_field=text_field,
    )
    loaded = source.load(recipe or "saved", dropout=0.0, attention_dropout=0.0)
    # The loss is that of the training script's own job for this model.
    kind = "gpt" if isinstance(source.config, GPTConfig) else "vit"
    report = fp8.diagnose(job_of(kind, "tiny", {"init_from": model}).loss, loaded, batch)
    show(repr(report))

    judged = source.recipe if source.recipe and not recipe else report.layers[0].recipe
    apart = set(() if recipe else source.other_recipes)
    wanted = {x.path: report.proposal.get(x.path, judged) for x in report.layers}
    whole = [r for r in wanted.values() if r and (r == judged or all(p.lhs for p in r.table()))]
    # The flags name one recipe, so a layer that needs any other one leaves FP8.
    usual = max(whole, key=whole.count, default=judged)
    excluded = apart | {path for path, own in wanted.items() if own != usual}
    show(f"\nFlags for training: {flags_for(usual, excluded)}")
    cures = set(report.proposal.values()) - {usual}
    cure = cures.pop() if len(cures) == 1 else None
    if cure and cure in whole:
        show(f"Or, to keep the worst layers in FP8: {flags_for(cure, apart)}")


def flags_for(recipe: Recipe, excluded: Collection[str]) -> str:
    """Returns the training flags that choose `recipe` and leave the `excluded` paths out of FP8."""
    words = ["--recipe", recipe.name]
    for field in dataclasses.fields(recipe):
        value = getattr(recipe, field.name)
        if value == field.default:
            continue
        if isinstance(value, bool):
            words.append(help_pages.flag(field.name if value else f"no_{field.name}"))
        else:
            words += [help_pages.flag(field.name), str(value)]
    if excluded:
        words += ["--exclude", *sorted(excluded)]
    return shlex.join(words)


HELP = Help(
    examples="""
    # Judge a run's layers under the recipe that it trained in
    nnx-fp8 diagnose runs/gpt
    # Ask what another recipe would do to them
    nnx-fp8 diagnose runs/gpt --recipe nvfp4
    """,
)
main = arguments.command(diagnose_model, HELP)

if __name__ == "__main__":
    main()
