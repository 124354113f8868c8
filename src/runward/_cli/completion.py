"""The candidates for shell completion. They are asked for at every Tab, so no journal is read."""

from collections.abc import Iterable
from contextlib import suppress

import click
from click.shell_completion import CompletionItem

from runward._model.errors import RunwardError
from runward._store.files import names_in
from runward._store.folder import is_run, storage


def runs(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    """The runs in storage, the trials and jobs in one of them, or else a path."""
    root, slash, rest = typed.partition("/")
    names: Iterable[str] = ()
    with suppress(RunwardError, OSError):
        home = storage()
        if not slash:
            names = [name for name in _starting(typed, names_in(home)) if is_run(home / name)]
        elif is_run(home / root):
            parts = _starting(rest, names_in(home / root))
            names = [f"{root}/{part}" for part in parts if part.startswith(("trial_", "job_"))]
    return [CompletionItem(name) for name in names] or [CompletionItem(typed, type="dir")]


def clusters(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    return _starting(typed, sorted(_cluster_names()))


def backends(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    return _starting(typed, sorted({"local", "ray", *_cluster_names()}))


def files(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def _cluster_names() -> set[str]:
    from importlib.metadata import entry_points

    from runward.backends._named import named_clusters

    names = entry_points(group="runward.schedulers").names
    with suppress(RunwardError, OSError):  # The command itself will say what is wrong.
        names.update(named_clusters())
    return names


def _starting(typed: str, names: Iterable[str]) -> list[str]:
    """Filter names by prefix. One with a line break would pass for two, so it is left out."""
    return [name for name in names if name.startswith(typed) and name.isprintable()]
