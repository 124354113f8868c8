"""Turning paths in a project on this machine into those in its copy on a cluster."""

import pickle
import pickletools
import re
import struct
from collections.abc import Mapping

from msgspec.structs import replace

from runward._core.experiment import NAMED
from runward._model.spec import Script, TrainSpec, WithWorkers
from runward._store.code.pickling import is_pickle
from runward._store.intent import Intent

_TEXTS = {"SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_BEFORE_PATH = r"(?:(?<=file://)|(?<=sqlite:///)|(?<![\w./~-]))"


class Relocation:
    """A path counts wherever it begins a word, as in `--config=PATH` or `file://PATH`."""

    def __init__(self, places: Mapping[str, str]) -> None:
        self._places = places
        roots = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
        self._pattern = re.compile(rf"{_BEFORE_PATH}({roots})(?:(?<=/)|(?![\w.-]))")

    def text(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._places[found[1]], text)

    def pickled(self, data: bytes) -> bytes:
        """This reaches `__file__`, and all that the program has made of it. Frames are optional."""
        opcodes = list(pickletools.genops(data))
        starts, parts = [at or 0 for _, _, at in opcodes], list[bytes]()
        for (opcode, value, _), at, end in zip(opcodes, starts, [*starts[1:], None], strict=True):
            if opcode.name in _TEXTS and isinstance(value, str) and self.text(value) != value:
                text = self.text(value).encode(errors="surrogatepass")
                parts.append(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)
            elif isinstance(value, bytes) and is_pickle(value):  # Each callback is one.
                inner = self.pickled(value)
                parts.append(pickle.BINBYTES8 + struct.pack("<Q", len(inner)) + inner)
            elif opcode.name != "FRAME":
                parts.append(data[at:end])
        return b"".join(parts)

    def intent(self, intent: Intent) -> Intent:
        spec = intent.spec
        assert isinstance(spec, WithWorkers)
        training = self._training(spec.training)
        trials = {
            name: replace(x, pickled=self.pickled(x.pickled)) for name, x in intent.trials.items()
        }
        spec = spec.with_training(training)
        return replace(intent, spec=spec, trials=trials)

    def _training(self, spec: TrainSpec) -> TrainSpec:
        task, origin = spec.task, spec.origin
        if isinstance(task, Script):
            task = replace(task, argv=tuple(map(self.text, task.argv)))
        moved = [self.text(entry) for entry in origin.sys_path if self.text(entry) != entry]
        experiment = {
            self.text(key): self.text(value) if key == NAMED else value
            for key, value in spec.experiment.items()
        }
        origin = replace(origin, cwd=self.text(origin.cwd), sys_path=tuple(moved), is_copy=True)
        return replace(spec, task=task, origin=origin, experiment=experiment)
