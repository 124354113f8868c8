"""Reading from the user's code how a module's variables begin, and which the program assigns."""

import ast
import dis
import inspect
import marshal
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

from runward._values.fingerprint import is_installed

Assigned = dict[int, dict[str, bool]]
"""By an object's id, the attributes that are assigned, and whether no branch leads round that."""
ITEMS = "[]"
"""Stands for an attribute in `table["key"] = ...`, and in a dict whose items are attributes."""

_LITERAL = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Load, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop),
)
_MAKERS = {"Path": Path, "dict": dict, "list": list, "set": set}
_ADDERS = ("add", "append", "extend", "setdefault", "update")
_PYC_HEADER_BYTES = 16
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Declarations(NamedTuple):
    """What a module's source says of its variables."""

    bound: set[str]
    """Those that it assigns outside its functions."""
    literals: dict[str, str]
    """Those that begin as a literal, with its `repr`."""
    classes: dict[str, dict[str, str]]
    """The same for the attributes of each class."""
    made: dict[str, str]
    """Those that are made with no arguments, as in `config = Config()`, with what is called."""
    derived: dict[str, set[str]]
    """Those that are worked out with no call, as in `settings.N // 2`, with the names they use."""
    managed: set[str]
    """Those that its functions assign, or keep as a private cache."""
    guards: set[str]
    """Those that such a function also tests, as in `if not ready: ready = True`."""


def declarations_in(file: str) -> Declarations:
    with suppress(OSError, SyntaxError, ValueError):
        return _declarations(Path(file).read_bytes())
    return _declarations(b"")


def constants_at_import(module: ModuleType) -> dict[str, str]:
    """Like `literals`, from the module's bytecode, since its source may have been edited since.

    A class's attribute is named `CLASS.NAME`.
    """
    with suppress(OSError, ValueError, EOFError):
        bytecode = Path(vars(module).get("__cached__") or "").read_bytes()
        return dict(_constants_in(marshal.loads(bytecode[_PYC_HEADER_BYTES:])))
    return {}


def _constants_in(code: CodeType, prefix: str = "") -> Iterator[tuple[str, str]]:
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for load, store in pairwise(steps):
        if isinstance(body := load.argval, CodeType) and not prefix:
            yield from _constants_in(body, f"{body.co_name}.")
        elif load.opname == "LOAD_CONST" and store.opname in ("STORE_NAME", "STORE_GLOBAL"):
            yield prefix + store.argval, repr(load.argval)


@cache
def _declarations(source: bytes) -> Declarations:
    tree = ast.parse(source)
    stores = _stores(tree.body)
    assigned = dict(_assigned_once(tree.body, stores))
    literals = _literals(assigned)
    private = {name for name in literals if name[0] == "_"}
    managed, guards = set[str](), set[str]()
    for function in ast.walk(tree) if private or b"global " in source else ():
        if isinstance(function, _Function):
            nodes = list(ast.walk(function))
            own = {name for x in nodes if isinstance(x, ast.Global) for name in x.names}
            tests = (y for x in nodes if isinstance(x, ast.If) for y in ast.walk(x.test))
            tested = {x.id for x in tests if isinstance(x, ast.Name)}
            managed |= own | (private & tested).intersection(map(_added_to, nodes))
            guards |= own & tested
    classes = {
        each.name: _literals(dict(_assigned_once(each.body, _stores(each.body))))
        for each in tree.body
        if isinstance(each, ast.ClassDef)
    }
    made = {
        name: ast.unparse(node.func).rpartition(".")[2]
        for name, node in assigned.items()
        if isinstance(node, ast.Call) and not (node.args or node.keywords)
    }
    derived = {
        name: set(_names_in(node))
        for name, node in assigned.items()
        if name not in literals and not any(isinstance(x, ast.Call) for x in ast.walk(node))
    }
    return Declarations(set(stores), literals, classes, made, derived, managed, guards)


def _added_to(node: ast.AST) -> str | None:
    match node:
        case ast.Subscript(ast.Name(name), _, ast.Store()):
            return name
        case ast.Attribute(ast.Name(name), method) if method in _ADDERS:
            return name
    return None


def _names_in(node: ast.AST) -> Iterator[str]:
    """Each with the attributes that are taken of it, as in `settings.config.depth`."""
    if isinstance(node, ast.Name | ast.Attribute):
        yield ast.unparse(node)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_in(child)


def _stores(body: list[ast.stmt]) -> Counter[str]:
    """How many statements outside a function assign each name, or a part of it."""
    outside = (each for each in body if not isinstance(each, _Function | ast.ClassDef))
    nodes = (x for each in outside for x in ast.walk(each))
    changed = (x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store))
    return Counter(getattr(getattr(x, "value", x), "id", "") for x in changed)


def _assigned_once(body: list[ast.stmt], stores: Counter[str]) -> Iterator[tuple[str, ast.expr]]:
    for each in body:
        match each:
            case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(ast.Name(name), _, node):
                if node and stores[name] == 1 and not name.startswith("__"):
                    yield name, node


def _literals(assigned: dict[str, ast.expr]) -> dict[str, str]:
    found = {}
    for name, node in assigned.items():
        if all(isinstance(x, _LITERAL) or getattr(x, "id", "") in _MAKERS for x in ast.walk(node)):
            with suppress(TypeError):  # The module has a `Path` of its own.
                found[name] = repr(eval(compile(ast.Expression(node), "", "eval"), dict(_MAKERS)))
    return found


def assigned_by_callers() -> Assigned:
    """The assignments such as `settings.LR = ...` that the user's running code has passed."""
    found: Assigned = defaultdict(dict)
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not is_installed(frame.f_code.co_filename):
            for owner, name, is_sure in _assigned_in(frame):
                found[id(owner)][name] = is_sure or found[id(owner)].get(name, False)
    return dict(found)


def _assigned_in(frame: FrameType) -> Iterator[tuple[object, str, bool]]:
    known, skips_to = frame.f_globals | dict(frame.f_locals), 0
    owner: object = None
    for step in takewhile(lambda x: x.offset < frame.f_lasti, dis.get_instructions(frame.f_code)):
        if step.opcode in dis.hasjrel and step.argval <= frame.f_lasti:
            skips_to = max(skips_to, step.argval)
        if step.opname in ("STORE_ATTR", "STORE_SUBSCR") and owner is not None:
            is_item = step.opname == "STORE_SUBSCR" or isinstance(owner, dict)
            yield owner, ITEMS if is_item else step.argval, step.offset >= skips_to
        if step.opname.startswith(("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
            # From Python 3.13, one instruction may load two locals.
            owner = known.get(step.argval[-1] if isinstance(step.argval, tuple) else step.argval)
        elif step.opname == "LOAD_ATTR":
            if not isinstance(owner, dict):
                owner = inspect.getattr_static(owner, step.argval, None)
        elif step.opname not in ("EXTENDED_ARG", "LOAD_CONST", "BINARY_SUBSCR"):
            owner = None
