"""What a worker can run: a training function, a validation, a script, or a map's tasks."""

import os
import runpy
import signal
import sys
from collections.abc import Mapping, Sequence

from runward._core.group.messages import CannotStart, Op, Raised, Returned, Returning
from runward._model.errors import RunwardError, UsageError
from runward._model.reports import Metrics
from runward._model.spec import Function, Script, Torch
from runward._store import files, returned
from runward._store.checkpoints.checkpoint import Checkpoint
from runward._store.code import pickles
from runward._store.code.frozen import children, hydra_folders
from runward._store.code.pickling import loads
from runward._store.code.source import place_of
from runward._values import placeholders
from runward._values.configs import merged
from runward._values.metrics import freeze
from runward._worker import frameworks, process_state, rendezvous, shipped_main, trackers
from runward._worker.session import MAX_ROW_BYTES, STOPPED, Session


class Task:
    """Loads and runs the user's code in a worker."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._store: object = None
        self.is_setting_up = True
        """While this is true, an exception is runward's failure and not the user's."""

    def run(self) -> Returned | Raised:
        task, rank = self._session.launch.spec.task, self._session.rank
        self.is_setting_up = False
        if self._session.launch.validates:
            return Returned(rank, self._validate())
        if self._session.launch.spec.tasks:
            from runward._worker.mapping.worker import MapWorker

            self._await_ranks(with_store=False)
            return MapWorker(self._session, self._load, self._run_python).run()
        frameworks.watch_imports(self._session)
        trackers.watch_imports(self._session)
        try:
            if isinstance(task, Function):
                return self._train(task)
            self._run_script(task)
            return Returned(rank)
        except SystemExit as exit_:
            if frameworks.is_interruption(exit_):
                raise SystemExit(STOPPED) from None
            raise

    def _train(self, task: Function) -> Returned:
        call = self._load(task.code)
        self._load_retry_rules()
        config = call.arguments
        if task.overrides is not None:
            trial = loads(task.overrides)
            config = merged(config, trial.get(call.trial_key, {}) if call.trial_key else trial)
        self._await_ranks(with_store=task.torch is not None, torch=task.torch)
        value = call.function(config) if call.takes_config else call.function()
        return self._send_value(value if self._session.rank == 0 else None)

    def _send_value(self, value: object) -> Returned:
        launch, packed = self._session.launch, returned.pack(value)
        if not packed.suffix:
            return Returned(launch.rank, packed.inline)
        if packed.suffix == "txt":
            print(f"runward: {packed.data.decode()}", file=sys.stderr)
        file = f"returned-{launch.attempt}-{launch.tag}.{packed.suffix}"
        for at in range(0, len(packed.data), MAX_ROW_BYTES):
            self._session.link.send(Returning(file, packed.data[at : at + MAX_ROW_BYTES]))
        return Returned(launch.rank, file=file)

    def _validate(self) -> Metrics:
        launch = self._session.launch
        assert launch.spec.validation is not None
        assert launch.checkpoint is not None
        call, request = self._load(launch.spec.validation.code), launch.checkpoint.validation
        keywords = call.arguments | (loads(request.kwargs) if request and request.kwargs else {})
        checkpoint = Checkpoint(self._session.folder.locate(launch.checkpoint.location))
        metrics = call.function(checkpoint, **keywords)
        if not isinstance(metrics, Mapping):
            kind = type(metrics).__name__
            raise Misuse(f"a validation function must return a dict of metrics, not {kind}")
        try:
            return freeze(metrics)
        except TypeError as error:
            raise Misuse(str(error)) from None

    def _run_script(self, task: Script) -> None:
        argv = task.argv if task.overrides is None else self._filled(task, task.overrides)
        program = task.form == "program"
        self._load_retry_rules()
        hydra_folders.keep_in(
            str(self._session.folder.outputs), is_trial=task.overrides is not None
        )
        self._await_ranks(with_store=not program and "torch" in sys.modules)
        if program:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
                signal.signal(number, signal.SIG_DFL)
            try:
                children.run_program(argv)
            except RunwardError as error:
                raise Misuse(str(error)) from None
        self._run_python(task, argv)

    def _run_python(self, task: Script, argv: Sequence[str]) -> None:
        name, sys.argv = argv[0], list(argv)
        if task.form == "module":
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            origin = self._session.launch.spec.origin
            folder, file = os.path.split(os.path.normpath(os.path.join(origin.cwd, name)))
            path = os.path.join(place_of(folder, origin, self._session.folder), file)
            if path.endswith(".py"):
                children.run_file(path)
            else:  # Perhaps a folder, an archive or bytecode.
                runpy.run_path(path, run_name="__main__")

    def _filled(self, task: Script, config: bytes) -> Sequence[str]:
        folder = self._session.folder
        own = placeholders.own_values(folder.run, folder.outputs)
        if placeholders.TRIAL_DIR in placeholders.names_in(task.argv):
            files.make_folder(folder.outputs)
        try:
            return placeholders.filled(task.argv, {**loads(config), **own}, task.spellings)
        except UsageError as error:
            raise Misuse(str(error)) from None

    def _load_retry_rules(self) -> None:
        if retry_code := self._session.launch.spec.retry_code:
            self._session.retry_on = pickles.load(self._session.folder, retry_code)

    def _load(self, name: str) -> pickles.Call:
        pickled_by = self._session.launch.spec.origin.python
        if pickled_by != pickles.python_version():
            raise Misuse(
                f"the code was pickled by Python {pickled_by}, but {sys.executable} on this node "
                f"is Python {pickles.python_version()}"
            )
        call: pickles.Call = pickles.load(self._session.folder, name)
        pickles.quote_sources(call)
        sys.argv[:] = call.argv
        process_state.restore(call.process_state)
        shipped_main.install(call, self._session.folder.code / name)
        return call

    def _await_ranks(self, *, with_store: bool, torch: Torch | None = None) -> None:
        """Wait until every rank has loaded its code."""
        self.is_setting_up = True
        if with_store and self._session.rank == 0:
            try:
                self._store = rendezvous.open_store()
            except OSError as error:
                reason = f"port {os.environ['MASTER_PORT']}: {os.strerror(error.errno or 0)}"
                self._session.ask(CannotStart(reason))
        self._session.join(Op.START)
        if torch is not None:
            rendezvous.form_group(self._session, torch)
        self.is_setting_up = False


class Misuse(UsageError):
    """The user's code is at fault, but has returned: no traceback would help."""
