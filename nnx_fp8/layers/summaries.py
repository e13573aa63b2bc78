"""Keeping a layer's helper methods out of `nnx.tabulate`."""

import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable)


def untabulated(method: Method) -> Method:
    """Marks a public method that a forward pass calls, and that is no function of arrays.

    `nnx.tabulate` jits each function with a public name that it finds on a module's class, and
    gives it a row. On the class, a method with this mark is no function.
    """
    return cast(Method, _Untabulated(method))


class _Untabulated:
    def __init__(self, function: Callable):
        self.function = function

    def __get__(self, module: Any, cls: type) -> Any:
        return self if module is None else types.MethodType(self.function, module)
