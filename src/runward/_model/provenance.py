"""What made an attempt: who started it, from which commit, and with what software."""

from enum import StrEnum

from runward._model.data import Data


class Invocation(Data, frozen=True):
    """One time that a person gave a run its code."""

    id: str
    """Attempts refer to it by this, which also names its file in the `provenance` folder."""
    at: float
    command: tuple[str, ...] = ()
    """The command line of the program that started the run, on `host` and in `cwd`."""
    host: str = ""
    cwd: str = ""
    resumes: str = ""
    """The earlier invocation whose command and pickles stand. Only the files were read again."""
    edited_main: str = ""
    """The program's own file, if that was edited after Python had read it."""


class GitProblem(StrEnum):
    NO_REPOSITORY = "no_repository"
    NO_GIT = "no_git"
    REFUSED = "refused"
    TOO_SLOW = "too_slow"


class Checkout(Data, frozen=True):
    """What git said of a project. After a `problem`, this has what was learned before that."""

    root: str = ""
    commit: str = ""
    branch: str = ""
    remote: str = ""
    changed_count: int | None = None
    """How many tracked files differed from the commit. `changed` names the first of them."""
    changed: tuple[str, ...] = ()
    untracked_count: int = 0
    untracked: tuple[str, ...] = ()
    diff: str = ""
    """A file in the `provenance` folder."""
    withheld: tuple[str, ...] = ()
    """Changed files that the diff leaves out, since their names say that they are secret."""
    filtered: tuple[str, ...] = ()
    """Files that may have changed too. Git would have to run a filter on them to tell."""
    is_cut: bool = False
    """The diff leaves out others too, for their size or their number."""
    problem: GitProblem | None = None


class Package(Data, frozen=True):
    version: str
    commit: str = ""
    """Set if pip installed it from a repository."""
    is_editable: bool = False


class Environment(Data, frozen=True):
    """A node's software. For workers that are another program than our Python, that is empty."""

    system: str
    variables: dict[str, str] = {}
    gpu_driver: str = ""
    python: str = ""
    executable: str = ""
    runward: str = ""
    packages: dict[str, Package] = {}
