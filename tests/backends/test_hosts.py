"""Nodes that are hosts of their own, on networks that split."""

import json

import pytest

from backends.kit import OnHosts
from backends.slurm_kit import fit
from backends.test_contract import FINISHED
from clusters.hosts import SlurmOnHosts
from support import eventually

NOTES_ITS_NETWORK = """
def loop():
    names = ("MASTER_ADDR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    seen = all_gather([os.uname().nodename, *map(os.environ.get, names)])
    rank() or note("seen", json.dumps(seen))
"""


@pytest.mark.parametrize(
    ("interface", "network"),
    [
        (None, ["10.0.0.1", "eth0", None]),
        ("ib0", ["10.1.0.1", "ib0", "=ib0"]),
        ("10.1.0.0/16", ["10.1.0.1", "ib0", "=ib0"]),
    ],
)
def test_the_nodes_meet_on_the_network_that_is_chosen(on_lag_3, interface, network):
    on_lag_3.launch(NOTES_ITS_NETWORK + fit("loop", workers_per_node=1, interface=interface)).wait(
        0
    )
    assert on_lag_3.notes("seen") == [[["n1", *network], ["n2", *network]]]


def test_an_interface_that_the_node_lacks_is_named_with_those_that_it_has(on_lag_3):
    program = on_lag_3.launch(NOTES_ITS_NETWORK + fit("loop", workers_per_node=1, interface="ib1"))
    assert "n1 has no interface 'ib1', only lo" in program.wait(0).output
    assert on_lag_3.ending() == ("ERRORED", "LAUNCH_FAILED")


# Each life commits as fast as it can, and notes every commit that it has been told of.
COMMITS_UNTIL_TOLD = """
def loop():
    host = os.uname().nodename
    note("at-life", os.getpid())
    for step in range(saved_step() + 1, 10**6):
        save(step, host=host)
        note("commits", json.dumps([host, step]))
        if os.path.exists("enough"):
            return
        time.sleep(0.05)
"""


@pytest.mark.parametrize("requeues", [True, False], ids=["requeued", "submitted anew"])
@pytest.mark.parametrize("lag_s", [0, 30])
def test_a_lead_that_is_cut_off_never_commits_beside_its_successor(own_slurm, lab, lag_s, requeues):
    """Slurm gives the silent node up and runs the job elsewhere, but can't end what runs there."""
    cluster = own_slurm(SlurmOnHosts, lag_s=lag_s, settings="MessageTimeout=2")
    site = OnHosts(lab, cluster)
    directives = [] if requeues else ["--no-requeue"]
    program = site.launch(COMMITS_UNTIL_TOLD + fit("loop", workers=1, directives=directives))
    [first] = site.at_gate("life")
    eventually(lambda: site.notes("commits"))

    with cluster.partitioned("n1"):
        before = len(site.notes("commits"))
        eventually(lambda: len(site.notes("commits")) > before + 3, "n1 to go on alone")
        cluster.admin("scontrol update NodeName=n1 State=DOWN Reason=silent")
        eventually(lambda: site.notes("commits")[-1][0] == "n2", "n2 to take over")
        eventually(lambda: not site.alive([first]), "n1's worker to end")
        site.open_gate("enough")
        program.wait(0)

    assert site.ending() == FINISHED
    manifests = [json.loads(path.read_text()) for path in site.storage.glob("run/manifests/*.json")]
    stored = sorted((m["index"], m["row"]["metrics"]) for m in manifests)
    assert [metrics["step"] for _, metrics in stored] == list(range(1, len(stored) + 1))
    hosts = [metrics["host"] for _, metrics in stored]
    assert hosts == sorted(hosts)
    assert {(m["host"], m["step"]) for _, m in stored} >= {*map(tuple, site.notes("commits"))}
    assert [step for step, _ in site.checkpoints()] == list(range(1, len(stored) + 1))


def test_a_group_that_is_split_commits_nothing_until_it_is_whole_again(own_slurm, lab):
    cluster = own_slurm(SlurmOnHosts, lag_s=3)
    site = OnHosts(lab, cluster)
    program = site.launch(fit("three_steps", workers_per_node=1))
    site.at_gate("go", 2)
    with cluster.partitioned("n2"):
        site.open_gate("go")
        staged = site.storage / "run/staging"
        eventually(lambda: len(list(staged.glob("*/shard-*"))) == 2, "both ranks to have saved")
        assert site.checkpoints() == [(1, "COMMITTED")]
    program.wait(0)
    assert site.checkpoints() == [(step, "COMMITTED") for step in (1, 2, 3)]
    assert site.ending() == FINISHED
