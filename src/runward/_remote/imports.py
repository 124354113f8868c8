"""The installed packages that a project imports, which a cluster's Python needs too."""

import ast
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from runward._model.errors import UsageError
from runward._remote.project import Project
from runward._store.code.selection import root_of
from runward._values.fingerprint import is_installed


def installed_imports(cwd: str) -> tuple[str, ...]:
    """Only imports at the top of a file count, since any other may be optional. Tests don't."""
    names: set[str] = set()
    with suppress(UsageError):  # It is no project.
        project = Project(root_of(cwd, cwd), [])
        for file in project.files:
            if file.endswith(".py") and not file.startswith("test") and "/test" not in file:
                names |= _imported(Path(project.root, file))
    names -= {*sys.stdlib_module_names, "runward", "setuptools", "__main__"}
    specs = {name: find_spec(name) for name in sorted(names)}
    return tuple(name for name, x in specs.items() if x and x.origin and is_installed(x.origin))


def _imported(path: Path) -> set[str]:
    with suppress(OSError, SyntaxError, ValueError):
        body = ast.parse(path.read_bytes()).body
        names = [each.name for node in body if isinstance(node, ast.Import) for each in node.names]
        names += [
            x.module for x in body if isinstance(x, ast.ImportFrom) and x.module and not x.level
        ]
        return {name.partition(".")[0] for name in names}
    return set()
