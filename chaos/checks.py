"""What must hold whatever is killed."""

import json
from contextlib import suppress

from chaos.model import EPOCHS, digest_of

TERMINAL = ("FINISHED", "ERRORED", "ABORTED")
GOOD_REASONS = {
    ("WORKER_LOST", "repeated"),
    ("NODE_FAILURE", "repeated"),
    ("OUT_OF_WALLTIME", "no_progress"),
}
"""A run is meant to give up when the same fault keeps coming with no checkpoint between."""


class Violation(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


class Reference:
    """What an undisturbed run leaves."""

    def __init__(self, subject):
        self._digests = _digests(subject)
        self._kept, self._weights = _kept(subject), _weights(subject)
        require(len(self._digests) == EPOCHS, "the undisturbed run did not train to its end")

    def check_whole(self, subject):
        """Every committed checkpoint has the bytes of its epoch. Returns how many were read."""
        count = 0
        for path in subject.path.glob("manifests/*.json"):
            found = None
            with suppress(FileNotFoundError):
                manifest = json.loads(path.read_bytes())
                found = digest_of(subject.path / manifest["location"])
            if path.exists():  # Or else retention took it meanwhile.
                expected = self._digests[manifest["row"]["metrics"]["epoch"]]
                require(found == expected, f"{path.stem} is committed, but isn't whole")
                count += 1
        return count

    def check_result(self, subject):
        require(_weights(subject) == self._weights, "the final weights differ")
        require(_digests(subject) == self._digests, "the reported history differs")
        kept = _kept(subject)
        require(kept == self._kept, f"retention left {kept}, and not {self._kept}")
        failures = subject.export()["validation_failures"]
        require(not failures, f"validations failed: {failures}")
        names = {name for name, _, _ in kept}
        left = [
            str(path.relative_to(subject.path))
            for pattern in ("checkpoints/*", "manifests/*", "staging", "*/*.draft", "*/*.heartbeat")
            for path in subject.path.glob(pattern)
            if path.name.removesuffix(".json") not in names
        ]
        require(not left, f"debris was left: {left}")


def check_status(subject, export, alive, *, may_be_aborted=False):
    """A terminal status must be the truth at the moment that it is first seen."""
    twice = [mark.name.removeprefix("twice-") for mark in subject.scratch.glob("twice-*")]
    require(not twice, f"these ranks ran twice at once: {twice}")
    status = export["status"]
    if status not in TERMINAL:
        return
    require(not alive, f"{status}, while these were alive: {alive}")
    held = subject.site.reservations()
    require(not held, f"{status}, while the cluster still had {held}")
    if status == "ABORTED" and may_be_aborted:
        return
    require(not pending(export), f"{status}, with validations pending")
    if status == "FINISHED":
        epoch = export["checkpoints"][-1]["metrics"]["epoch"]
        require(epoch == EPOCHS - 1, f"FINISHED at epoch {epoch}")
    else:
        failure = export["attempts"][-1]["failure"] or {}
        reason = failure.get("name"), failure.get("decision")
        require(reason in GOOD_REASONS, f"{status} for no good reason: {export['detail']}")


def pending(export):
    return [c["name"] for c in export["checkpoints"] if c["status"] == "PENDING_VALIDATION"]


def _digests(subject):
    lines = (subject.path / "metrics" / "rank-0.jsonl").read_bytes().splitlines()
    reports = [json.loads(line)["metrics"] for line in lines]
    return {metrics["epoch"]: metrics["digest"] for metrics in reports if "digest" in metrics}


def _kept(subject):
    return [(c["name"], c["status"], c["metrics"]) for c in subject.export()["checkpoints"]]


def _weights(subject):
    last = subject.path / "checkpoints" / _kept(subject)[-1][0]
    return {path.name: path.read_bytes() for path in last.iterdir()}
