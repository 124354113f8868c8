"""A `State` in a run that starts from another's checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from runward._model.errors import UsageError
from runward._store.checkpoints.checkpoint import Checkpoint
from runward.train._state import files
from runward.train._state.group import Group
from runward.train._state.parts import Part
from runward.train._state.progress import FILE


def parts_named(found: dict[str, Part], names: Sequence[str]) -> dict[str, Part]:
    if unknown := [name for name in names if name not in found]:
        known = ", ".join(name for name in found if name not in files.OURS)
        raise UsageError(f"start_parts has {unknown[0]!r}, but the parts are {known}")
    return {name: found[name] for name in names}


def take_parts(checkpoint: Checkpoint, asked: str, group: Group, parts: dict[str, Part]) -> None:
    with checkpoint.as_directory() as folder:
        for name, part in parts.items():
            saved = _saved(Path(folder), asked, group)
            if name not in saved.progress.parts:
                raise UsageError(f"{asked} has no {name!r}, only {', '.join(saved.progress.parts)}")
            saved.restore(name, part, {}, group.tell)


def announce_fork(checkpoint: Checkpoint, asked: str, group: Group) -> None:
    with checkpoint.as_directory() as folder:
        step = _saved(Path(folder), asked, group).progress.step
    group.tell(
        f"going on from step {step} of {asked}, whose steps count towards epochs and max_steps. "
        'For its weights alone, give State start_parts=["model"]'
    )


def _saved(folder: Path, asked: str, group: Group) -> files.Saved:
    if not (folder / FILE).exists():
        raise UsageError(
            f"no State has saved {asked}. Load it from get_checkpoint() yourself, before you make "
            "the State, and give that start_parts=[]"
        )
    return files.Saved(folder, asked, group.rank)
