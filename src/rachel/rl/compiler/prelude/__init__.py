"""Python's and NumPy's functions and methods, in the subset of Python that compiles. This code runs only compiled.

The operations that it calls take an Emitter first, which the translator supplies.
"""

from collections.abc import Callable

REPLACEMENTS: dict[object, Callable[..., object]] = {}  # by the library function that each one replaces


def replaces[Function: Callable[..., object]](*originals: object) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        REPLACEMENTS.update(dict.fromkeys(originals, function))
        return function

    return register
