"""`verify` and its report: whether the matmuls that asked for FP8 got it from the compiler.

Each layer's matmul is put in a numbered scope, which survives compilation. `compiled/` builds and
reads the program, and this module compares its matmuls with those that were asked for.
"""

import collections
import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any, Literal

import jax
from flax import nnx
from jax.interpreters import partial_eval

from nnx_fp8.autodiff.microbatching import is_node
from nnx_fp8.conversion import jaxprs
from nnx_fp8.conversion.report import collapsed
from nnx_fp8.diagnostics.compiled import hlo, offline, ptx
from nnx_fp8.diagnostics.tables import Tabular
from nnx_fp8.errors import UserError
from nnx_fp8.layers.kinds import matmul_layers
from nnx_fp8.numerics import hardware

Status = Literal["fp8", "fallback", "unconfirmed", "not meant"]

_PRINTED: dict[str, str] = {"not meant": "unquantized"}
_SHOWN = 12
_LABEL = re.compile(r"layer(\d+)_label")
_PLAIN_PRODUCT = re.compile(r"plain_(forward|input_grad|kernel_grad)")


@dataclasses.dataclass(frozen=True)
class LayerCheck:
    """What the compiler made of one layer's matmuls: a row of the report of `fp8.verify`."""

    name: str
    """A layer's path, or else the named scopes around a matmul."""
    status: Status
    """One of "fp8", "fallback", "unconfirmed" and "not meant", which `fp8.verify` explains."""
    matmuls: int
    """How many matmuls asked for FP8. If none did, the number of plain ones."""
    evidence: str
    """What the compiled program shows, such as "cuBLAS call on FP8"."""


@dataclasses.dataclass(frozen=True)
class OtherMatmul:
    """Matmuls that did not ask for FP8, and have the same shapes and source."""

    shapes: str
    """The shapes of the two operands, as in `[8,16] x [16,4]`."""
    source: str
    """The file, the line and the function that they come from."""
    count: int
    """How many such matmuls the traced function has."""
    flops: int
    """Their FLOPs in all."""


@dataclasses.dataclass(frozen=True, repr=False)
class Verification(Tabular):
    """The result of `fp8.verify`: which matmuls of a compiled function have FP8 instructions.

    It prints as a table with a status for each layer, and shows as HTML in a notebook.
    """

    target: str
    """The name of the device that the function was compiled for."""
    layers: list[LayerCheck]
    """A check for each layer and each other scope with matmuls, those that asked for FP8 first."""
    note: str
    """A remark on what a compile for this target can prove."""
    flop_share: float = 0.0
    """The share of the compiled program's matmul FLOPs that have FP8 instructions."""
    others: list[OtherMatmul] = dataclasses.field(default_factory=list)
    """The matmuls that did not ask for FP8, those with the most FLOPs first."""

    @property
    def fallbacks(self) -> list[str]:
        """The names of the layers that asked for FP8, and were compiled to something else."""
        return [layer.name for layer in self.layers if layer.status == "fallback"]

    @property
    def ok(self) -> bool:
        """Whether some layer asked for FP8, and all that asked are proven to have got it."""
        return {layer.status for layer in self.layers} - {"not meant"} == {"fp8"}

    def _verdict(self) -> list[str]:
        counts = collections.Counter(_PRINTED.get(x.status, x.status) for x in self.layers)
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        return [
            f"Compiled for {self.target}, not run: {summary or 'no matmul'}."
            + " A CPU only emulates FP8." * (self.target == "cpu"),
            f"{self.flop_share:.1%} of the matmul FLOPs are in FP8.",
        ]

    def _rows(self) -> list[list[str]]:
        alike = collections.defaultdict(list)
        for x in self.layers:
            alike[_PRINTED.get(x.status, x.status), str(x.matmuls), x.evidence].append(x.name)
        body = [[name, *cells] for cells, names in alike.items() for name in collapsed(names)]
        return [["Layer", "Status", "Matmuls", "Evidence"], *body]

    def _sentences(self) -> list[str]:
        lines = [f"  {x.count} of {x.shapes}, from {x.source}" for x in self.others[:_SHOWN]]
        if self.others[_SHOWN:]:
            lines.append(f"  and {len(self.others) - _SHOWN} smaller kinds, which .others lists")
        return ["Matmuls that did not ask for FP8:"] * bool(lines) + [*lines, self.note]


def verify(fn: Callable[..., Any], *args: Any, target: str | None = None) -> Verification:
    """Compiles `fn(*args)`, and reports for each layer whether its matmuls really are in FP8.

    It runs nothing. A training step has three matmuls for each layer, or two where the input needs
    no gradient. Products that a recipe leaves out of FP8 are not counted. Each layer gets a status:

    - "fp8": each matmul is a cuBLAS FP8 call, or a GPU kernel with FP8 or FP4 tensor-core
      instructions. FP8 operands in the HLO alone are no proof.
    - "fallback": it asked for FP8 and got something else, as on a CPU or an A100.
    - "unconfirmed": fewer FP8 matmuls can be traced to it than it asked for, since the compiler
      merged or rewrote some.
    - "not meant", printed as "unquantized": it did not ask for FP8.

    A GPU chooses between cuBLAS and Triton by timing them, which a `target` cannot do. So both are
    compiled, and a layer counts if either has FP8 instructions. On the GPU itself, leave `target`
    out to check the program that was chosen.

    Args:
        fn: A model, one of its methods, or any function of a model, such as a training step or
            `fp8.grad(loss_fn)`.
        *args: The arguments of `fn`. An array may be a `jax.ShapeDtypeStruct`. Layers are known by
            path only if their model is `fn` or is among these.
        target: A GPU to compile for, which need not be present: "a100", "a100-40gb", "l4", "l40s",
            "rtx4090", "rtx5090", "h100", "h200" or "b200". That needs the `compile` extra. By
            default, this machine's device. Under a mesh, which may be abstract, or for arguments on
            one, it compiles for as many GPUs. Give sharding constraints as `jax.P(...)` then, since
            a `NamedSharding` names this machine's devices.

    Returns:
        A `Verification`. Its `.ok` is true if every layer that asked for FP8 got it. A plain layer
        never asked, so also read `.flop_share` and `.others`.

    Examples:
        A CPU only emulates FP8, so there every FP8 layer is a fallback:

        >>> model = nnx.Sequential(fp8.Fp8Linear(16, 16, rngs=nnx.Rngs(0)))
        >>> gradient = fp8.grad(lambda model, x: (model(x) ** 2).mean())
        >>> report = fp8.verify(gradient, model, jnp.ones((16, 16)))  # or with target="h100"
        >>> report.ok, report.fallbacks
        (False, ['layers.0'])
    """
    if isinstance(fn, nnx.Module) and args and inspect.isfunction(args[0]):
        raise UserError("The function comes first: verify(fp8.grad(loss_fn), model, *batch).")
    traced, names = _trace(fn, args, target)
    lowered = traced.lower()
    requested = _by_layer(hlo.requested_matmuls(lowered), names)
    paths = offline.PATHS.values() if target else [{}]
    programs = [ptx.compile_and_inspect(lowered, options).matmuls for options in paths]
    compiles = [_by_layer(matmuls, names) for matmuls in programs]
    device = target or hardware.current().name
    checks = [_check(name, asked, [c[name] for c in compiles]) for name, asked in requested.items()]
    note = (
        "A GPU times cuBLAS against Triton kernels of many tile sizes, and keeps the fastest. "
        "Here Triton's tile is untuned, so a layer counts as FP8 if either has FP8 instructions."
        if target
        else "Pass target='h100' to check what a GPU would get."
        if device == "cpu"
        else "This is the program that the device's autotuner chose."
    )
    checks.sort(key=lambda x: x.status == "not meant")
    return Verification(device, checks, note, max(map(_fp8_share, programs)), _others(traced))


def _fp8_share(matmuls: list[hlo.Matmul]) -> float:
    """Returns the share of these matmuls' FLOPs that are proven to have FP8 instructions."""
    return sum(m.flops for m in matmuls if m.runs_in_fp8) / (sum(m.flops for m in matmuls) or 1)


def _others(traced: jax.stages.Traced) -> list[OtherMatmul]:
    """Returns the matmuls that did not ask for FP8, grouped by shapes and source, largest first."""
    jaxpr = traced.jaxpr.jaxpr
    needed, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    alike = collections.defaultdict(list)
    for dot in jaxprs.dots_in(needed):
        if not _asks_for_fp8(dot.scope):
            alike[dot.shapes, dot.source].append(dot.flops)
    others = [OtherMatmul(*key, len(flops), sum(flops)) for key, flops in alike.items()]
    return sorted(others, key=lambda x: -x.flops)


def _asks_for_fp8(scope: str) -> bool:
    """Returns whether a matmul in this named scope is a product that a recipe puts in FP8."""
    return "fp8_matmul" in scope and not _PLAIN_PRODUCT.search(scope)


def _trace(fn: Callable, args: tuple, target: str | None) -> tuple[jax.stages.Traced, list[str]]:
    """Traces `fn(*args)` for `target`, with each layer's matmul in a numbered scope.

    Returns the trace, and the layers' paths in the order of those numbers.
    """
    if isinstance(owner := getattr(fn, "__self__", None), nnx.Module):
        fn, args = fn.__func__, (owner, *args)  # type: ignore[attr-defined]
    elif isinstance(fn, nnx.Module):
        fn, args = type(fn).__call__, (fn, *args)
    # NNX would take a bare shape for a constant, so each travels in a Variable.
    args = jax.tree.map(
        lambda x: _Shape(x) if isinstance(x, jax.ShapeDtypeStruct) else x, args, is_leaf=is_node
    )
    graphdef, state = nnx.split(args, graph=True)
    names: list[str] = []

    def labelled(state: nnx.State) -> Any:
        args = nnx.merge(graphdef, state)
        args = jax.tree.map(lambda x: x[...] if type(x) is _Shape else x, args, is_leaf=is_node)
        models = [arg for arg in args if matmul_layers(arg)]
        layers = matmul_layers(models[0] if len(models) == 1 else models)
        for path, layer in layers.items():
            layer.label(f"layer{len(names)}_label")
            names.append(path or "(the model)")
        # Return the new state too. Otherwise the compiler would drop the backward pass of a step
        # that returns only its loss.
        return fn(*args), nnx.state(args, graph=True)

    if target is None:
        return jax.jit(labelled).trace(state), names
    return offline.trace_for(target, labelled, state), names


class _Shape(nnx.Variable):
    """Holds an argument that is only a shape."""


def _by_layer(matmuls: list[hlo.Matmul], names: list[str]) -> dict[str, list[hlo.Matmul]]:
    """Groups matmuls by the layer whose numbered scope they lie in, or else by their scopes."""
    found = collections.defaultdict(list)
    for matmul in matmuls:
        labels = _LABEL.findall(matmul.scope)
        found[names[int(labels[-1])] if labels else _scope_name(matmul)].append(matmul)
    return found


def _scope_name(matmul: hlo.Matmul) -> str:
    """Names a matmul outside any known layer by the user's scopes, without those that JAX adds."""
    if "fp8_matmul" in matmul.scope:
        return "(layers not among the arguments)"
    words = re.sub(r"\w*jit\([^()]*\)|\w+\(|\)", "", matmul.scope).split("/")[:-1]
    noise = re.compile(r"while|body|cond|checkpoint|remat\w*|closed_call|branch_\w+|.*->.*|")
    return "/".join(dict.fromkeys(w for w in words if not noise.fullmatch(w))) or "(unnamed)"


def _evidence(matmul: hlo.Matmul) -> str:
    """Describes, for the report, the evidence that a matmul has FP8 instructions or lacks them."""
    bits = "FP4" if matmul.dtypes[0].startswith("f4") else "FP8"
    operands = bits if matmul.fp8 else " x ".join(dict.fromkeys(matmul.dtypes))
    if matmul.kind == "cublas":
        return f"cuBLAS call on {operands}"
    if matmul.kind == "mosaic" and matmul.runs_in_fp8:
        return "nnx-fp8's kernel, with FP8 wgmma instructions"
    if not (matmul.fp8 and matmul.instructions):
        return f"{operands} operands in the HLO"
    if not matmul.runs_in_fp8:
        return f"Triton on {bits}, with 16-bit instructions in the PTX"
    scaled = "block-scaled " * any("block_scale" in i for i in matmul.instructions)
    return f"Triton, with {scaled}{bits} instructions in the PTX"


def _check(name: str, asked: list[hlo.Matmul], paths: list[list[hlo.Matmul]]) -> LayerCheck:
    """Gives a layer its status, by comparing the matmuls that it `asked` for with those compiled.

    `paths` has the layer's matmuls in each compile, such as one with Triton and one with cuBLAS.
    """
    wanted = [m for m in asked if _asks_for_fp8(m.scope)]
    if wanted:  # The products that the recipe leaves out of FP8 are no fallbacks.
        paths = [[m for m in path if not _PLAIN_PRODUCT.search(m.scope)] for path in paths]
    verdicts = sorted(((m.runs_in_fp8, _evidence(m)) for path in paths for m in path), reverse=True)
    evidence = "; ".join(dict.fromkeys(text for _, text in verdicts))
    # How many matmuls there are on each path that has nothing but FP8 for this layer.
    proven = [len(path) for path in paths if path and all(m.runs_in_fp8 for m in path)]
    status: Status
    if not wanted:
        status = "not meant"
    elif max(proven, default=0) >= len(wanted):
        status = "fp8"
    else:
        status = "fallback" if verdicts and not proven else "unconfirmed"
    evidence = evidence or "merged or rewritten by the compiler"
    if 0 < len(wanted) < len(asked):
        evidence += f"; the recipe leaves {len(asked) - len(wanted)} more out of FP8"
    return LayerCheck(name, status, len(wanted or asked), evidence)
