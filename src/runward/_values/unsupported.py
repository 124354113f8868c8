"""Refusing an argument or a name that a peer has and we lack, with what to use in its place."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from runward._model.errors import UsageError
from runward._values.arguments import nearest

T = TypeVar("T")


class UnknownArgumentError(UsageError):
    """A class was given an argument that it lacks. `args` has the class, the name and advice."""

    def __str__(self) -> str:
        return "{} has no argument {!r}: {}".format(*self.args)


def unsupported(**alternatives: str) -> Callable[[type[T]], type[T]]:
    """Make a class refuse arguments that Ray has and we lack, saying what to do instead.

    Any other unknown argument gets the nearest spelling.
    """

    def decorate(cls: type[T]) -> type[T]:
        init = cls.__init__

        @functools.wraps(init)
        def checked(self: T, /, *args: Any, **kwargs: Any) -> None:
            known = list(inspect.signature(init).parameters)[1:]
            for name in kwargs.keys() - known:
                advice = alternatives.get(name) or nearest(name, known)
                raise UnknownArgumentError(cls.__name__, name, advice)
            init(self, *args, **kwargs)

        cls.__init__ = checked  # type: ignore[method-assign,assignment]
        return cls

    return decorate


def unsupported_members(**alternatives: str) -> Callable[[type[T]], type[T]]:
    """Make a class say what to use in place of members that Ray's has."""

    def decorate(cls: type[T]) -> type[T]:
        for name, advice in alternatives.items():
            setattr(cls, name, _Unsupported(f"{cls.__name__} has no {name}: {advice}"))
        return cls

    return decorate


class _Unsupported:
    """Unlike `__getattr__`, a descriptor also speaks when it is asked for on the class."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(self._message)


def unsupported_names(module: str, /, **alternatives: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, which says what to use in place of names that Ray's module has."""

    def refuse(name: str) -> NoReturn:
        if name in alternatives:  # `from module import name` would reword an AttributeError.
            raise ImportError(f"{module} has no {name}: {alternatives[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
