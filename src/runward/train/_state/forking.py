"""A `State` in a run that starts from another's checkpoint."""

from collections.abc import Sequence
from pathlib import Path

from runward._model.errors import UsageError
from runward._model.spec import StartingPoint
from runward._store.checkpoints import views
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


def to_go_on_from(checkpoint: Checkpoint, start: StartingPoint, group: Group) -> Checkpoint:
    """The checkpoint for a fork that takes all the parts."""
    asked, session = start.asked, group.session
    if start.resume_code and session:
        checkpoint = views.to_start(session.folder, start.resume_code, group.rank, group.size)
    elif start.is_aside:
        group.tell(
            f"{asked} was saved outside the loop, with all that its code did to the parts there"
        )
    with checkpoint.as_directory() as folder:
        step = _saved(Path(folder), asked, group).progress.step
    group.tell(
        f"going on from step {step} of {asked}, whose steps count towards epochs and max_steps. "
        'For its weights alone, give State start_parts=["model"]'
    )
    return checkpoint


def nothing_trained(asked: str, step: int) -> UsageError:
    return UsageError(
        f"no step was left to train, so the result would be that of {asked}. Its {step} steps "
        'count towards epochs and max_steps: raise those, or give State start_parts=["model"] '
        "to take its weights alone and begin at step 0"
    )


def _saved(folder: Path, asked: str, group: Group) -> files.Saved:
    if not (folder / FILE).exists():
        raise UsageError(
            f"no State has saved {asked}. Give the State start_parts=[] and then, if state.step "
            "is 0, load it from get_checkpoint() yourself"
        )
    return files.Saved(folder, asked, group.rank)
