"""Each private name of JAX and Flax that we use. When one changes, its own case fails.

Nothing here imports the library, which would fail as a whole and not say why.
"""

import ast
import functools
import inspect
import pkgutil
import re
from pathlib import Path

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

ROOT = Path(__file__).parents[1]
PRIVATE = re.compile(r"(jax|flax)\.(\w+\.)*_|flax\.nnx\.nn\.")


def uses_in_source():
    """Each name that is reached from a private import, with the calls that are made of it."""
    uses = {}
    for top in ("nnx_fp8", "models", "scripts"):
        for file in (ROOT / top).rglob("*.py"):
            nodes, imported = list(ast.walk(ast.parse(file.read_text("utf-8")))), {}
            for node in nodes:
                for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                    name = ".".join(filter(None, (getattr(node, "module", None), alias.name)))
                    imported[alias.asname or alias.name] = name
            for node in nodes:
                target = node.func if isinstance(node, ast.Call) else node
                if not isinstance(target, ast.Name | ast.Attribute):
                    continue
                head, dot, rest = ast.unparse(target).partition(".")
                name = imported.get(head, "") + dot + rest
                if PRIVATE.match(name) and re.fullmatch(r"[\w.]+", name):
                    uses.setdefault(name, []).extend([node] * (node is not target))
    return uses


USES = uses_in_source()
CUDNN = "jax._src.cudnn.fused_attention_stablehlo"
# Names that the source replaces, or reaches through an object.
INDIRECT = [
    f"{CUDNN}.check_cudnn_version",
    f"{CUDNN}.check_compute_capability",
    f"{CUDNN}.is_cuda_compute_capability_equal",
    "jax._src.core.Trace.process_primitive",
    "jax._src.core.Trace.process_custom_jvp_call",
    "jax._src.core.Trace.process_custom_vjp_call",
    "jax._src.core.Trace.stage_value",
    "jax._src.core.Trace._weakref",
    "jax._src.core.Trace.requires_low",
    "jax._src.earray.EArray._data",
    "jax._src.dtypes.ExtendedDType.type",
    "flax.nnx.Module._pytree__is_pytree",
]


def test_the_source_was_searched():
    assert {"jax._src.core.Trace", f"{CUDNN}.MaskType.PADDING_CAUSAL"} <= set(USES)
    assert USES["jax._src.interpreters.partial_eval.partial_eval_jaxpr_custom"]


@pytest.mark.parametrize("name", sorted({*USES, *INDIRECT}))
def test_it_exists_and_takes_our_arguments(name):
    found = pkgutil.resolve_name(name)
    # On Python 3.11 a function under one of JAX's caches shows no signature.
    for call in USES.get(name, []) if inspect.isfunction(found) or inspect.isclass(found) else []:
        keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
        inspect.signature(found).bind_partial(*call.args, **keywords)


@pytest.mark.parametrize(
    "rule",
    [
        "add", "allow_conversion", "full", "global_sharded_result_handler",
        "physical_element_aval", "tangent_dtype", "zero",
    ],
)  # fmt: skip
def test_jax_asks_an_extended_dtype_for(rule):
    assert re.search(rf"_rules(\.|, ['\"]){rule}\b", source_of_jax())


@functools.cache
def source_of_jax():
    files = Path(jax.__file__).parent.rglob("*.py")
    return "".join(file.read_text("utf-8") for file in files)


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, jax.vmap])
def test_a_trace_has_a_parent_trace(transform):
    def function(x):
        with jax.extend.core.take_current_trace() as trace:
            parents.append(trace.parent_trace)
        return x.sum()

    parents = []
    transform(function)(jnp.ones(2))
    assert parents


def test_einsum_takes_a_dot_general():
    assert "_dot_general" in inspect.signature(jnp.einsum).parameters


def test_a_module_class_takes_pytree():
    assert not type(nnx.Module)("Plain", (nnx.Module,), {}, pytree=False)._pytree__is_pytree


MESH = jax.sharding.AbstractMesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
# The primitives that we know by name: a function that has one, and the parameters that we read.
PRIMITIVES = {
    "jit": (jax.jit(jnp.sin), "name jaxpr"),
    "remat2": (jax.checkpoint(jnp.sin), "jaxpr prevent_cse policy"),
    "cond": (lambda x: lax.cond(True, jnp.sin, jnp.cos, x), "branches"),
    "scan": (lambda x: lax.map(jnp.sin, x), "jaxpr length reverse unroll ft_in|num_consts"),
    "custom_vjp_call": (lambda x: with_a_custom_gradient(x), "call_jaxpr"),
    "shard_map": (
        jax.shard_map(jnp.sin, mesh=MESH, in_specs=jax.P(), out_specs=jax.P()),
        "mesh newly_manual_axes|manual_axes",
    ),
    "dot_general": (lambda x: x @ x, "dimension_numbers preferred_element_type out_sharding"),
    "ragged_dot_general": (
        lambda x: lax.ragged_dot(x, x[None], jnp.array([2])),
        "ragged_dot_dimension_numbers group_offset preferred_element_type",
    ),
    "convert_element_type": (lambda x: x.astype(jnp.bfloat16), "new_dtype"),
}
with_a_custom_gradient = jax.custom_vjp(lambda x: x)
with_a_custom_gradient.defvjp(lambda x: (x, None), lambda _, dy: (dy,))


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_primitive_has_its_name_and_parameters(name):
    function, wanted = PRIMITIVES[name]
    equations = jax.make_jaxpr(function)(jnp.ones((2, 2))).eqns
    params = {equation.primitive.name: equation.params for equation in equations}[name]
    assert not [key for key in wanted.split() if not params.keys() & key.split("|")]
