"""Starting this very runward on a login node, which needs only Python and our dependencies."""

import hashlib
import io
import os
import re
import tarfile
from base64 import b64encode
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from shlex import join, quote

from runward._batch.shell import quoted
from runward._store.mirror import Site

NOT_THERE, LACKS_PACKAGES = 97, 98
"""Exit statuses of `start_command`."""

REQUIREMENTS = ("click>=8.2", "cloudpickle>=3.0", "msgspec>=0.19", "psutil>=6.0", "rich>=13.7")

_PARENT = Path(__file__).resolve().parents[2]
_PACKAGES = ("runward", "hydra_plugins/runward_launcher")
_NAMES = [each.partition(">")[0] for each in REQUIREMENTS]

# Any Python must be able to read this.
_BOOT = f"""\
import sys
if sys.version_info < (3, 11):
    sys.exit("%s is Python %s, and runward needs 3.11" % (sys.executable, sys.version.split()[0]))
sys.path[:] = filter(None, sys.path)
from importlib.util import find_spec
missing = [name for name in {_NAMES} if not find_spec(name)]
if missing:
    sys.stderr.write("%s lacks %s\\n" % (sys.executable, ", ".join(missing)))
    sys.exit({LACKS_PACKAGES})
from runward._server.main import main
main(*sys.argv[1:])
"""


def workdir_of(site: Site) -> str:
    """A command over SSH starts in the home folder."""
    return os.path.join(".", re.sub(r"^~(/|$)", "", site.workdir or "runward_jobs"))


def start_command(site: Site, first: bytes = b"") -> str:
    """A bash command that becomes the server, if this version of the source is there.

    sshd takes no input until the command has started, so a `first` request saves a round trip.
    """
    arguments = f'"$rw_work" {quote(b64encode(first).decode())}'
    storage = 'export RUNWARD_STORAGE="$rw_work/runs"' if site.workdir else ""
    return f"""
        [ -d {quote(_folder(site))} ] || exit {NOT_THERE}
        rw_work=$(cd -- {quote(workdir_of(site))} && pwd -P)
        {_set_up(site)}
        export PYTHONPATH="$rw_work/lib/{_digest()}${{PYTHONPATH:+:$PYTHONPATH}}"; {storage}
        exec {_python(site)} -c {quoted(_BOOT)} {arguments} <&7 >&8 7<&- 8>&-
        """


def install_command(site: Site) -> str:
    """It unpacks `archive` from its input. The folder appears whole, or not at all."""
    folder = quote(_folder(site))
    return f"""
        umask go-w; draft={folder}.$$; trap 'rm -rf -- "$draft"' EXIT
        mkdir -p -- "$draft" && tar -xzmof - -C "$draft" || exit
        [ -d {folder} ] || mv -- "$draft" {folder}
        """


def pip_command(site: Site) -> str:
    return f"{_set_up(site)}\n{_python(site)} -m pip install {join(REQUIREMENTS)}"


def archive() -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz", format=tarfile.USTAR_FORMAT) as tar:
        for name, text in _sources():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text))
    return data.getvalue()


def _set_up(site: Site) -> str:
    """A line that only works on compute nodes may fail here. None can use the session's streams."""
    lines = "".join(f"eval {quoted(line)}\n" for line in site.setup)
    return f'rw_home=$PWD; exec 7<&0 8>&1 </dev/null >&2\n{lines}cd -- "$rw_home"'


def _python(site: Site) -> str:
    is_at_home = site.python.startswith("~/")
    return f'"$HOME"/{quoted(site.python[2:])}' if is_at_home else quoted(site.python)


def _folder(site: Site) -> str:
    return f"{workdir_of(site)}/lib/{_digest()}"


@cache
def _digest() -> str:
    digest = hashlib.sha256()
    for name, text in _sources():
        digest.update(f"{name} {len(text)} ".encode() + text)
    return digest.hexdigest()[:16]


def _sources() -> Iterator[tuple[str, bytes]]:
    for package in _PACKAGES:
        for path in sorted((_PARENT / package).rglob("*.py")):
            yield str(path.relative_to(_PARENT)), path.read_bytes()
