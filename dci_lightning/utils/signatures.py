"""Constructor introspection."""

import inspect


def get_constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The named parameters of `cls`, including those that it passes to its base classes as `**kwargs`."""
    constructors = (vars(base)["__init__"] for base in reversed(cls.__mro__[:-1]) if "__init__" in vars(base))
    return {
        name: parameter
        for constructor in constructors
        for name, parameter in list(inspect.signature(constructor).parameters.items())[1:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
