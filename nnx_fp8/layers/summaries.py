"""The `untabulated` decorator, which keeps a layer's helper methods out of `nnx.tabulate`.

`Site` and its subclasses use it on methods that would fail under the jit that `tabulate` adds.
"""

import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable)


def untabulated(method: Method) -> Method:
    """Hides a public method from `nnx.tabulate`. On an instance the method works as before.

    `nnx.tabulate` jits each function with a public name that it finds on a module's class, and
    gives it a row. Use this on a method that a forward pass calls, and that takes or returns
    something other than arrays.
    """
    return cast(Method, _Untabulated(method))


class _Untabulated:
    """A descriptor that is a bound method on an instance, but is no function on the class."""

    def __init__(self, function: Callable):
        self.function = function

    def __get__(self, module: Any, cls: type) -> Any:
        return self if module is None else types.MethodType(self.function, module)
