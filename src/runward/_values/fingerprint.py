"""Any value as a short text that is the same in every process, and differs if the value does."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from runward._values import omega

MAX_TEXT = 80
MAX_DEPTH = 16
MAX_FIELDS = 200
"""A mapping that is deeper or larger is data, and is compared as one value."""

_NOT_THE_USERS = (
    "<frozen",
    f"{inspect.__file__.rsplit('/', 1)[0]}/",
    f"{__file__.rsplit('/', 2)[0]}/",
)
_SCALARS = {type(None), bool, int, float, str}


def settings(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The values in a nest of mappings, dataclasses and namespaces, with names such as "a/b"."""
    found = fields(value)
    if name and not (found and len(found) <= MAX_FIELDS and depth < MAX_DEPTH):
        yield name, value
        return
    for key, item in (found or {}).items():
        yield from settings(item, f"{name}/{key}" if name else str(key) or "''", depth + 1)


def fields(value: Any) -> Mapping[Any, Any] | None:
    """What a mapping, a dataclass, a namespace or a class of constants holds, or else None."""
    value = omega.shown(value) if omega.is_config(value) else value
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if type(value) is type:
        return _constants(value)
    return vars(value) if type(value).__name__ in ("Namespace", "SimpleNamespace") else None


def _constants(cls: type) -> dict[str, Any] | None:
    """The attributes of a class that has no methods, such as `class CFG: lr = 0.1`."""
    every = {key: item for base in cls.__mro__[-2::-1] for key, item in vars(base).items()}
    found = {key: item for key, item in every.items() if not key.startswith("__")}
    has_methods = any(hasattr(type(item), "__get__") for item in found.values())
    return None if has_methods or not found else found


def fingerprint(value: Any) -> str:
    """Code is known by its module and name, as an edit is no new experiment. Data counts whole."""
    try:
        return _Speller().spell(value)
    except RecursionError:
        return f"<{type(value).__name__}>"


def is_installed(file: str) -> bool:
    """Whether a file of code is Python's, a library's or runward's, and so not the user's."""
    return "-packages/" in file or file.startswith(_NOT_THE_USERS)


def is_users_module(module: object) -> bool:
    """A notebook's `__main__` has no file."""
    own = getattr(module, "__dict__", {})
    file = own.get("__file__")
    return not is_installed(file) if isinstance(file, str) else own.get("__name__") == "__main__"


def bound_values(function: FunctionType) -> dict[str, Any]:
    """A function's defaults, and the variables of its closure."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    found = {each.name: each.default for each in parameters if each.default is not each.empty}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def digest(data: str | bytes | memoryview) -> str:
    from hashlib import sha256

    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return "#" + sha256(raw).hexdigest()[:12]


class _Speller:
    """Turns one value into text, and visits each object in it once."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}
        """The texts by id. Each value is held, so that its id is not used again."""

    def spell(self, value: Any) -> str:
        if type(value) in _SCALARS:
            return _shortened(_scalar(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "..."  # For a value that holds itself.
            self._seen[id(value)] = value, _shortened(self._whole(value))
        return self._seen[id(value)][1]

    def _whole(self, value: Any) -> str:
        value = omega.shown(value) if omega.is_config(value) else value
        if isinstance(value, type | FunctionType | BuiltinFunctionType | ModuleType):
            module = getattr(value, "__module__", None)
            prefix = "" if module in (None, "builtins", "__main__") else f"{module}."
            return prefix + str(getattr(value, "__qualname__", value.__name__))
        if hasattr(type(value), "__fspath__"):
            return repr(value.__fspath__())
        if isinstance(value, bytes | bytearray):
            return f"<bytes {digest(memoryview(value))}>"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self.spell, value))}]"
        if isinstance(value, set | frozenset):
            return "{" + ", ".join(sorted(map(self.spell, value))) + "}"
        if isinstance(value, Mapping):
            items = (f"{self.spell(key)}: {self.spell(item)}" for key, item in value.items())
            return "{" + ", ".join(sorted(items)) + "}"
        with suppress(Exception):  # An object's methods are the user's code.
            return self._array(value) if _is_array(value) else self._object(value)
        return f"<{type(value).__name__}>"

    def _array(self, array: Any) -> str:
        """Hash an array's bytes. A tensor's pickle won't do, as it holds an address."""
        shape = tuple(array.shape)
        if not shape or getattr(array.dtype, "hasobject", False):
            return self.spell(array.tolist())
        flat = array.flatten() if hasattr(array, "detach") else array.ravel()
        if hasattr(flat, "detach"):
            import torch

            flat = flat.detach().cpu().contiguous().view(torch.uint8).numpy()
        return f"<{array.dtype} array {shape} {digest(memoryview(flat.view('u1')))}>"

    def _object(self, value: Any) -> str:
        """Hash what pickle would make the object from."""
        recipe = value.__reduce_ex__(4)
        if isinstance(recipe, str):
            return recipe
        parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
        return f"<{type(value).__name__} {digest(self.spell(parts))}>"


def _is_array(value: Any) -> bool:
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return bool(packages & {"numpy", "torch"}) and hasattr(value, "tolist")


def _scalar(value: Any) -> str:
    """1.0 is spelled as 1, to which it is equal."""
    if type(value) is int and value.bit_length() > 1000:
        return hex(value)  # Python refuses to spell a very long integer in decimal.
    return repr(value).removesuffix(".0")


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT // 2]}... {digest(text)}"
