"""`runward show`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from runward._cli import completion
from runward._cli.common import run_argument, status_line
from runward._model.errors import RunwardError, UsageError
from runward._model.records import ROOT, Role
from runward._store.folder import Folder
from runward._store.snapshot import Snapshot
from runward._values.words import counted
from runward.runs._reading import read, say

if TYPE_CHECKING:
    from runward._store.sizes import Size


@click.command()
@run_argument
@click.option(
    "--attempt", type=int, metavar="N", help="For the options below, by default the last."
)
@click.option(
    "--code",
    metavar="DIR",
    shell_complete=completion.files,
    help="Write the source that ran into this new or empty folder.",
)
@click.option("--diff", is_flag=True, help="Print the uncommitted changes, for git apply.")
@click.option("--packages", is_flag=True, help="Print the workers' packages, as pip freeze does.")
def show(folder: Folder, attempt: int | None, code: str | None, diff: bool, packages: bool) -> None:
    """Show what made a run: each attempt's command, config, commit, software and hosts."""
    from runward._present import provenance
    from runward._present import show as words
    from runward.runs import _source

    if diff + packages + (code is not None) > 1:
        raise UsageError("give only one of --code, --diff and --packages")
    if code == "":
        raise UsageError("--code needs the name of a folder")
    snapshot = read(folder)
    if snapshot.run.role is Role.ALLOCATION:
        raise UsageError(f"{folder.name} only held nodes: show {folder.of(ROOT).handle}")
    made = provenance.of_attempt(snapshot, attempt)
    if code:
        names = _source.write_out(folder, made, Path(code).expanduser())
        click.echo(f"Wrote {counted(len(names), 'file')} to {code}")
    elif diff:
        sys.stdout.buffer.write(_source.diff_of(folder, made))
    elif packages:
        if not (lines := words.package_lines(made)):
            raise RunwardError(f"the packages are unknown: {words.why_no_packages(made)}")
        click.echo("\n".join(lines))
    else:
        shown = [made] if attempt else provenance.provenance_of(snapshot)
        lines = words.sections(snapshot, shown, _size_of(snapshot))
        click.echo("\n".join([status_line(snapshot), *lines]))
    for note in words.caveats(made, of_diff=diff) if code or diff else ():
        say(note)


def _size_of(snapshot: Snapshot) -> "Size | None":
    from runward._store.sizes import Size, size_of

    if not snapshot.folder.mirror:
        return size_of(snapshot)
    from runward._protocol.remote import Measure
    from runward._remote.connection import UnreachableError, connection_to
    from runward._remote.sites import name_there, site_at

    site = site_at(snapshot.folder)
    try:
        return connection_to(site).call(Measure(name_there(site, snapshot.folder)), Size)
    except UnreachableError:
        return None
