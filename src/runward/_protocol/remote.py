"""The messages between a person's machine and the server that it starts over SSH.

A request gets any number of pieces, and then an `Answer` or an `Error`. Only `Upload` gets nothing.
Both ends run the same source, so none of this is a stored format.
"""

from typing import Any, Literal

from runward._model.cleaning import Keep
from runward._model.data import Data
from runward._model.jobs import Submission

GREETING = b"\n--runward-server--\n"
"""What comes before this was printed by a login script."""

PIECE_BYTES = 4 * 1024 * 1024
TAIL_BYTES = 4096

Verb = Literal["abort", "pause", "resize", "resume", "resume failed", "carry on", "stacks"]

Held = dict[str, tuple[int, str]]
"""The files that the asker has some of: each one's size, and a digest of that or of its tail."""


class Look(Data, frozen=True, tag="Look"):
    """Send what a mirror lacks. `Found` comes before the pieces, and the answer is `Looked`."""

    name: str
    identity: str
    held: Held
    settled: dict[str, float]
    """The runs that had ended and are mirrored in full, each with its `updated_at`."""
    is_whole: bool
    """Logs and all ranks' metrics are wanted too."""


class Found(Data, frozen=True, tag="Found"):
    path: str
    identity: str
    is_private: bool = False
    """Only its owner can enter the run's folder, as its journal may have a key."""


class Looked(Data, frozen=True):
    held: bool
    successor: Submission | None
    settled: dict[str, float]


class Fetch(Data, frozen=True, tag="Fetch"):
    """Send a file, or a folder's files. The answer has the name and mode of each.

    A file's own name is "". A folder's ends with "/".
    """

    path: str
    held: Held


class Piece(Data, frozen=True, tag="Piece"):
    """Part of a file. At offset 0 it replaces whatever the asker had."""

    name: str
    offset: int
    packed: bytes


class ListRuns(Data, frozen=True, tag="ListRuns"):
    pass


class Measure(Data, frozen=True, tag="Measure"):
    """The answer is the run's `Size`."""

    name: str


class Steer(Data, frozen=True, tag="Steer"):
    name: str
    verb: Verb
    size: int = 0


class Started(Data, frozen=True):
    """From where a follower is to tell of a run that has just been given a controller."""

    segment: int
    logs: dict[str, int]
    notes: tuple[str, ...] = ()


class Compare(Data, frozen=True, tag="Compare"):
    """Begin a launch. The answer is `Compared`."""

    name: str
    token: str
    is_fresh: bool
    listings: tuple[str, ...]
    """The digests of the `Listing`s that together name all the files."""


class Compared(Data, frozen=True):
    python: str
    place: str
    """The folder that has, or will have, the run's own copies of its projects."""
    incomplete: frozenset[str]
    """The listings that are not there, or that name a file which is not."""


class FindMissing(Data, frozen=True, tag="FindMissing"):
    """The answer has those of the digests whose files must be sent."""

    digests: tuple[str, ...]


class Upload(Data, frozen=True, tag="Upload"):
    """The next part of a file. With a `digest` it is whole, and is kept for later launches too."""

    number: int
    packed: bytes
    digest: str = ""


class Sent(Data, frozen=True, array_like=True):
    digest: str
    is_executable: bool
    is_shared: bool
    """The file is part of a dataset, which runs share instead of copying."""


Listing = dict[str, Sent]
"""Some of the files, by their paths in the run's place. It is uploaded and kept as they are."""


class Launch(Data, frozen=True, tag="Launch"):
    """Bring the run's copy up to date, and start the run. With a known token, nothing is done."""

    intent: bytes
    empty_folders: tuple[str, ...]
    pickles: dict[str, int]
    named: tuple[str, ...]
    """The texts that may name files for the snapshot."""
    starting: dict[str, str | dict[str, int | None]]
    """Each folder of files to start from, by its name in `code`.

    It is a path or a URL for the host to read, or else the files' uploads. None is an empty folder.
    """
    provenance: dict[str, int]
    """The uploads of what git said on the person's machine, by their names."""


class Check(Data, frozen=True, tag="Check"):
    """Try what a run would need. The answer is a list of `Finding`s."""

    backend: dict[str, Any]
    modules: tuple[str, ...]
    python: str


class Finding(Data, frozen=True):
    verdict: Literal["ok", "note", "FAILED"]
    text: str


class Clean(Data, frozen=True, tag="Clean"):
    """The answer is the `Extent` of a clean-up or, once it is confirmed, where files are left."""

    name: str
    holder: str
    """The token of the run's last controller, as the asker has seen it."""
    keep: Keep
    is_confirmed: bool = False


class FindCopies(Data, frozen=True, tag="FindCopies"):
    """The answer has the project copies that no run uses, with the bytes that each would free."""

    older_than_s: float | None


class RemoveCopies(Data, frozen=True, tag="RemoveCopies"):
    """The answer says where jobs' own files are left."""

    names: tuple[str, ...]


class Answer(Data, frozen=True, tag="Answer"):
    value: Any = None


class Error(Data, frozen=True, tag="Error"):
    kind: str
    message: str


Cleaning = Clean | FindCopies | RemoveCopies
Request = (
    Look | Fetch | ListRuns | Measure | Steer | Compare | FindMissing | Upload | Launch | Check
) | Cleaning
Reply = Found | Piece | Answer | Error
