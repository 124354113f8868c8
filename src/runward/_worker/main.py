"""The main function of a worker process: set up, run the task, report the outcome and exit."""

import faulthandler
import os
import sys
from contextlib import suppress
from typing import NoReturn

from msgspec.structs import replace

from runward._core.group.messages import Debugging, Exiting, Raised, Returned
from runward._failures.capture import capture
from runward._failures.stacks import is_ours
from runward._model.errors import UsageError
from runward._model.exit_codes import Exit
from runward._model.faults import Fault, Kind
from runward._model.reasons import Why
from runward._model.records import ROOT
from runward._model.spec import Script
from runward._protocol.worker import STACK_SIGNAL, Launch
from runward._store.code.frozen import children
from runward._store.code.source import (
    check_kept,
    copies_of,
    search_path,
    working_directory,
)
from runward._worker import debugging
from runward._worker.exiting import exit_code_of, exit_quickly
from runward._worker.faults import in_own_files, quote_snapshot
from runward._worker.link import Link
from runward._worker.rendezvous import keep_off_dns, reseed
from runward._worker.session import STOPPED, Session, Trained
from runward._worker.tasks import Misuse, Task

News = Returned | Raised | Exiting


def main(link_fd: int | str, stacks_fd: int | str) -> NoReturn:
    link = Link(int(link_fd), int(stacks_fd))
    launch = link.receive()
    if not isinstance(launch, Launch):
        os._exit(1)
    os.set_inheritable(int(stacks_fd), False)
    faulthandler.enable(int(stacks_fd))
    faulthandler.register(STACK_SIGNAL, int(stacks_fd))
    os.environ.update(launch.env)
    session = Session(link, launch)
    session.open()
    code = _run(session)
    if launch.spec.is_script:
        sys.exit(code)
    exit_quickly(code)


def _run(session: Session) -> int:
    """Run the task and tell the agent how it went. Returns the exit code."""
    launch, task, pid = session.launch, Task(session), os.getpid()
    news: News
    try:
        _set_up(session)
        news = task.run()
        code = int(isinstance(news, Raised))
    except SystemExit as exit_:
        code = exit_code_of(exit_)
        news = Exiting(code) if code or launch.validates else Returned(launch.rank)
    except Misuse as misuse:
        code, news = 1, Raised(launch.rank, Fault(Kind.USER, Exit.EXCEPTION, f"failed: {misuse}"))
    except BaseException as error:
        if os.getpid() != pid:
            raise
        quote_snapshot(error)
        code, news = 1, Raised(launch.rank, in_own_files(_fault_of(error, session, task), session))
    if os.getpid() != pid:  # A child of the user's own fork has run off the end of their code.
        return code
    if session.state:
        news = _end_state(session, session.state, news)
        code = code or int(isinstance(news, Raised))
    if isinstance(news, Returned):
        session.warnings.check_programs()
        if launch.spec.is_script:
            return code  # Threads that it started may be doing the work, so only its exit tells.
        session.finish_uploads()
    session.leaving = code != 0
    session.link.send(news)
    if code and session.state and session.state.holds_steps:
        with suppress(SystemExit):
            session.ask()  # Only a stop ends this wait, and it comes after the rescue.
    return code


def _end_state(session: Session, state: Trained, news: News) -> News:
    """A handler that exits in the middle of a step leaves that step to be rescued."""
    signal = session.warnings.heard
    if isinstance(news, Returned) and signal and state.holds_steps:
        news = Raised(
            session.rank, Fault(Kind.PREEMPTED, Exit.PREEMPTED, Why.ENDED_AFTER_WARNING(signal))
        )
    try:
        state.note_end(is_clean=isinstance(news, Returned))
    except SystemExit:
        return Exiting(STOPPED)
    except UsageError as misuse:
        return Raised(session.rank, Fault(Kind.USER, Exit.EXCEPTION, f"failed: {misuse}"))
    except Exception as error:
        return session.unwritten(error)
    return news


def _set_up(session: Session) -> None:
    launch, origin = session.launch, session.launch.spec.origin
    check_kept(origin, session.folder)
    sys.path[:] = search_path(origin, session.folder, sys.path)
    sys.argv[:] = [""]
    reseed()
    trial = f" of {session.folder.run}" * (session.folder.run != ROOT)
    who = f"rank {launch.rank}{trial}"
    debugging.install(who, lambda on: session.link.send(Debugging(launch.rank, on)))
    if launch.spec.is_script and "torch" in sys.modules:
        keep_off_dns()
    os.chdir(working_directory(origin, session.folder))
    attempt = f"{launch.run}-{'validation' if launch.validates else launch.attempt}"
    if copies := copies_of(origin, session.folder, attempt):
        children.serve(copies)


def _fault_of(error: BaseException, session: Session, task: Task) -> Fault:
    """A script that is missing, or can't be executed, is no bug of ours and needs no traceback."""
    fault = capture(error, retry_wanted=session.wants_retry(error))
    if fault.exit is Exit.EXCEPTION and task.is_setting_up:
        return replace(fault, kind=Kind.REFUSED, exit=Exit.SETUP_FAILED)
    if fault.exit is Exit.EXCEPTION and session.warnings.may_have_caused(fault.traceback):
        return replace(fault, kind=Kind.PREEMPTED, exit=Exit.PREEMPTED)
    script = session.launch.spec.task
    began = not all(is_ours(frame.file) or frame.file == "<frozen os>" for frame in fault.frames)
    if isinstance(script, Script) and isinstance(error, ImportError | OSError) and not began:
        return Fault(fault.kind, fault.exit, f"could not run {script.argv[0]}: {fault.message}")
    return fault
