"""A short `make chaos`, and proof that its checks can fail."""

import json
import sys
from pathlib import Path
from random import Random

import pytest

from chaos.checks import Reference, Violation
from chaos.driver import Driver, Tally
from chaos.subject import Subject

REPOSITORY = Path(__file__).parents[2]


def test_a_run_survives_thirty_faults(lab):
    command = (sys.executable, "-m", "chaos", "--faults", 30, "--seed", 1)
    chaos = lab.start(*command, PYTHONPATH=str(REPOSITORY), TMPDIR=str(lab.path))
    assert chaos.process.wait(170) == 0, chaos.output
    assert chaos.output.startswith("30 faults in ")
    assert not lab.processes()


def test_the_checks_notice_damage(lab):
    subject = Subject(lab.path, "undisturbed")
    Driver(subject, None, Random(0), Tally()).run(faults=0)
    reference = Reference(subject)
    reference.check_result(subject)

    (subject.path / "checkpoints" / "half-written").mkdir()
    with pytest.raises(Violation, match="debris"):
        reference.check_result(subject)

    manifest = json.loads(max(subject.path.glob("manifests/*.json")).read_text())
    (subject.path / manifest["location"] / "rank-1").write_bytes(b"torn")
    with pytest.raises(Violation, match="isn't whole"):
        reference.check_whole(subject)
    with pytest.raises(Violation, match="weights differ"):
        reference.check_result(subject)
