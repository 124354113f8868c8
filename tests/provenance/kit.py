"""A repository to start runs from, and what `show` says of them."""

import subprocess

from click.testing import CliRunner

from runward import runs
from runward._cli import main

IDENTITY = ("-c", "user.name=me", "-c", "user.email=me@example.org", "-c", "safe.directory=*")


def git(folder, *arguments, **options):
    done = subprocess.run(
        ["git", *IDENTITY, *arguments], cwd=folder, capture_output=True, check=True, **options
    )
    return done.stdout.decode().strip()


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "--", *files)
    git(folder, "commit", "-q", "--allow-empty", "-m", "work")
    return git(folder, "rev-parse", "HEAD")


def show(*arguments, expect=0):
    result = CliRunner().invoke(main, ["show", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result


def made(name):
    return runs.get(name).export()["provenance"]
