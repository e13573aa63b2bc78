"""Jinja's immutable sandbox, with limits on the time and the text that one rendering may take.

`template.py` compiles chat templates with it, since they come with downloaded models. Jinja's own
sandbox stops a template from reaching Python, but not from looping for ever or doubling a string.
So the template's syntax tree is rewritten to pass every loop, call and piece of text by a meter.
"""

import contextvars
import re
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import jinja2
from jinja2 import nodes, sandbox, visitor

MAX_SECONDS = 2
MAX_SIZE = 1 << 25
"""The most characters in the output, and the most characters or items in any one value."""

_DEAR = 1000  # One bit of a number, or one step of padding, counts as this many characters.
_LONG_NUMBER = re.compile(r"[%{][^%{}\s]{0,20}?\d{9}")  # A format's width, as in %1000000000s.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson"}


class _Meter:
    """The CPU-time deadline of one rendering, and the number of characters that it has written."""

    def __init__(self) -> None:
        self._deadline, self._ticks, self.written = time.thread_time() + MAX_SECONDS, 0, 0

    def tick(self) -> None:
        """Raises `OverflowError` past the deadline. It reads the slow clock on every 16th call."""
        self._ticks += 1
        if not self._ticks % 16 and time.thread_time() > self._deadline:
            raise OverflowError(f"it runs for longer than the limit of {MAX_SECONDS} seconds")


_meter: contextvars.ContextVar[_Meter] = contextvars.ContextVar("meter")


def render(template: jinja2.Template, variables: dict[str, Any]) -> str:
    """Renders a template from `Sandbox.metered`. Past a limit it raises `OverflowError`."""
    _meter.set(_Meter())
    return template.render(variables)


class Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """A Jinja environment with limits. Compile with `metered`, and render with `render`."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, **options: Any):
        super().__init__(**options)
        del self.globals["lipsum"]  # It writes any amount of text.
        self.filters |= {"_each": _each, "_value": _value, "_width": _width, "_written": _written}

    def metered(self, source: str) -> jinja2.Template:
        """Compiles a template's source, with the checks of time and size inserted."""
        tree = _Metering().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Evaluates `*`, `**` or `%`, after checking that the result would not be huge."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else (left | right).bit_length()
            _check(bits * _DEAR)
        elif operator == "*":
            count, items = (left, right) if isinstance(left, int) else (right, left)
            _check(count * len(items) if isinstance(count, int) and isinstance(items, Sized) else 0)
        elif isinstance(left, str):
            _width(context, left)
        return super().call_binop(context, operator, left, right)


class _Metering(visitor.NodeTransformer):
    """Rewrites a template's syntax tree, so that loops, output and widths pass through checks."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_each", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("_written", part) for part in node.nodes]
        elif isinstance(node, nodes.Call | nodes.Filter):
            name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", "")
            if name == "format":
                owner: Any = node if isinstance(node, nodes.Filter) else node.node
                owner.node = owner.node and _through("_width", owner.node)
            elif name in _PADDING:
                node.args = [_through("_width", argument) for argument in node.args]
                for keyword in node.kwargs:
                    keyword.value = _through("_width", keyword.value)  # type: ignore[attr-defined]
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        """Checks an assigned value. Only by assignment or as an argument can one grow in steps."""
        node.node = _through("_value", self.visit(node.node))
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        node.args = [_through("_value", argument) for argument in node.args]
        for keyword in node.kwargs:
            keyword.value = _through("_value", keyword.value)
        return node


def _through(name: str, node: Any) -> nodes.Filter:
    """Wraps a node of the syntax tree in the filter `name`."""
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


# Taking the context keeps Jinja from running these filters while it compiles.
@jinja2.pass_context
def _each(_: Any, items: Iterable[Any]) -> Iterator[Any]:
    """A filter that checks the time at each item of a loop."""
    meter = _meter.get()
    for item in items:
        meter.tick()
        yield item


@jinja2.pass_context
def _value(_: Any, value: Any) -> Any:
    """A filter that checks the time, and the length of a string or a list."""
    _meter.get().tick()
    if isinstance(value, str | list | tuple):
        _check(len(value))
    return value


@jinja2.pass_context
def _width(_: Any, value: Any) -> Any:
    """A filter that refuses a padding width, or a format string, that would make a huge text."""
    if isinstance(value, int):
        _check(value * _DEAR)
    elif isinstance(value, str) and _LONG_NUMBER.search(value):
        _check(10**9)
    return value


@jinja2.pass_context
def _written(_: Any, value: Any) -> str:
    """A filter that adds a piece of output to the meter's total, and checks that and the time."""
    meter, text = _meter.get(), str(value)
    meter.tick()
    meter.written += len(text)
    _check(meter.written)
    return text


def _check(size: int) -> None:
    """Raises `OverflowError` if `size` is over `MAX_SIZE`."""
    if size > MAX_SIZE:
        raise OverflowError(f"it makes more than the limit of {MAX_SIZE:,} characters")
