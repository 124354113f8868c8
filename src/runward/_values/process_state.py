"""What a program has set outside its own file, which a fresh process would lack.

Workers import the user's modules anew. So `settings.THRESHOLD = 0.1` has to be done there again.
"""

import ast
import importlib
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from runward._values.fingerprint import is_users_module
from runward._values.identity import PLAIN

ProcessState = dict[str, Any]
_LITERAL = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop),
)


def taken() -> ProcessState:
    modules = {name: each for name, each in list(sys.modules.items()) if _is_imported(name, each)}
    state: ProcessState = {"variables": [x for name in modules for x in _set_in(modules[name])]}
    if torch := sys.modules.get("torch"):
        dtype, has_gradients = torch.get_default_dtype(), torch.is_grad_enabled()
        state |= {} if dtype is torch.float32 else {"dtype": dtype}
        state |= {} if has_gradients else {"gradients": False}
    if (logging := sys.modules.get("logging")) and logging.root.handlers:
        state["log_level"] = logging.root.level
    return state


def restore(state: ProcessState) -> None:
    for module, name, is_object, value in state.get("variables", ()):
        if not is_object:
            _put(importlib.import_module(module), name, value)
        elif hasattr(sys.modules.get(module), name):
            for attribute, each in value.items():
                setattr(getattr(sys.modules[module], name), attribute, each)
    if "dtype" in state:
        importlib.import_module("torch").set_default_dtype(state["dtype"])
    if "gradients" in state:
        importlib.import_module("torch").set_grad_enabled(False)
    if "log_level" in state:
        importlib.import_module("logging").basicConfig(level=state["log_level"])


def _put(module: ModuleType, name: str, value: Any) -> None:
    """Another module may have imported the very dict, list or set."""
    own: Any = getattr(module, name, None)
    if type(own) is type(value) and isinstance(value, dict | list | set):
        own.clear()
        (own.extend if isinstance(own, list) else own.update)(value)
    else:
        setattr(module, name, value)


def _is_imported(name: str, module: object) -> bool:
    own = getattr(module, "__dict__", {})
    is_named = own.get("__name__") == name and "main__" not in name
    return is_named and is_users_module(module) and own["__file__"].endswith(".py")


def _set_in(module: ModuleType) -> Iterator[tuple[str, str, bool, Any]]:
    """Literals that have changed since, and what has been set on objects such as `Config()`.

    A variable that the module works out, such as a device or a path, is left to each host. So is
    the record of a set-up that the module has done in this process.
    """
    try:
        tree = ast.parse(Path(str(module.__file__)).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    own, assigned = vars(module), dict(_assigned_once(tree.body))
    changed = _changed(assigned, own)
    is_whole = all(map(_is_plain, changed.values()))
    managed = {name for x in ast.walk(tree) if isinstance(x, ast.Global) for name in x.names}
    for name, value in changed.items():
        if _is_plain(value) and (name not in managed or (is_whole and name[0] != "_")):
            yield module.__name__, name, False, value
    for name, node in assigned.items():
        is_made = isinstance(node, ast.Call) and not (node.args or node.keywords)
        if is_made and not callable(own.get(name)) and (attributes := _set_on(own.get(name))):
            yield module.__name__, name, True, attributes
    for each in tree.body:
        if isinstance(each, ast.ClassDef) and type(cls := own.get(each.name)) is type:
            found = _changed(dict(_assigned_once(each.body)), vars(cls))
            if found and all(map(_is_plain, found.values())):
                yield module.__name__, each.name, True, found


def _changed(assigned: dict[str, ast.expr], now: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, node in assigned.items():
        if name in now and all(isinstance(each, _LITERAL) for each in ast.walk(node)):
            first = eval(compile(ast.Expression(node), "<literal>", "eval"))
            if not _is_plain(now[name]) or repr(now[name]) != repr(first):
                found[name] = now[name]
    return found


def _assigned_once(body: list[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    """The names that no other statement outside a function could have changed during the import."""
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    nodes = [x for each in body if not isinstance(each, definitions) for x in ast.walk(each)]
    changed = (x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store))
    stores = Counter(getattr(getattr(x, "value", x), "id", "") for x in changed)
    for each in body:
        match each:
            case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(ast.Name(name), _, node):
                if node and stores[name] == 1 and not name.startswith("__"):
                    yield name, node


def _set_on(value: Any) -> dict[str, Any]:
    """Only an object that is cheap to make can be compared with a new one."""
    kind = type(value)
    is_bare = kind.__init__ is object.__init__ or "Namespace" in kind.__name__
    if not ((is_bare or is_dataclass(value)) and hasattr(value, "__dict__")):
        return {}
    try:
        new = vars(kind())
    except TypeError:
        return {}
    plain = {name: each for name, each in vars(value).items() if _is_plain(each)}
    return {name: each for name, each in plain.items() if repr(each) != repr(new.get(name, ...))}


def _is_plain(value: Any, depth: int = 8) -> bool:
    if type(value) in (list, tuple, set, dict):
        inner = value.items() if type(value) is dict else value
        return depth > 0 and all(_is_plain(each, depth - 1) for each in inner)
    return type(value) in PLAIN or isinstance(value, PurePath)
