"""A short `make chaos`, and proof that its checks can fail."""

import json
import sys
from pathlib import Path
from random import Random

import pytest

from chaos import maps
from chaos.campaign import deal
from chaos.checks import Reference, Violation, check_status
from chaos.driver import Driver, Tally
from chaos.model import claim
from chaos.sites import SITES, Local
from chaos.subject import Subject

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.campaign
def test_a_run_survives_thirty_faults(lab):
    command = (sys.executable, "-m", "chaos", "local", "--faults", 30, "--seed", 1)
    chaos = lab.start(*command, PYTHONPATH=str(REPOSITORY), TMPDIR=str(lab.path))
    assert chaos.process.wait(170) == 0, chaos.output
    assert chaos.output.startswith("local: 30 faults in ")
    assert not lab.processes()


@pytest.mark.parametrize("site", [*SITES.values(), *maps.SITES.values()])
def test_a_campaign_of_the_usual_size_has_every_fault(site):
    assert set(deal(site.deck, site.faults, Random(0))) == site.deck.keys()


def test_the_checks_notice_a_rank_that_runs_twice(lab):
    subject = Subject(Local(), lab.path, "run")
    claim(0, subject.scratch)
    claim(1, subject.scratch)
    check_status(subject, subject.export(), subject.others())

    claim(1, subject.scratch)
    with pytest.raises(Violation, match=r"twice at once: \['1'\]"):
        check_status(subject, subject.export(), subject.others())


@pytest.mark.campaign
def test_the_checks_notice_damage(lab):
    subject = Subject(Local(), lab.path, "undisturbed")
    Driver(subject, None, Random(0), Tally()).run(faults=())
    reference = Reference(subject)
    reference.check_result(subject)

    subject.site.reservations = lambda: ["7 job-1 RUNNING"]
    with pytest.raises(Violation, match="the cluster still had"):
        check_status(subject, subject.export(), subject.others())

    (subject.path / "checkpoints" / "half-written").mkdir()
    with pytest.raises(Violation, match="debris"):
        reference.check_result(subject)

    manifest = json.loads(max(subject.path.glob("manifests/*.json")).read_text())
    (subject.path / manifest["location"] / "rank-1").write_bytes(b"torn")
    with pytest.raises(Violation, match="isn't whole"):
        reference.check_whole(subject)
    with pytest.raises(Violation, match="weights differ"):
        reference.check_result(subject)
