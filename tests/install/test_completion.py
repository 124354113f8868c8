"""Tab, pressed in a real bash on a terminal."""

import os
import shutil
import sys
from pathlib import Path

import pexpect
import pytest

from support import PATIENCE_S
from tests.docs.pages import ROOT, Page

ODD = ["my run", "$(touch ran) `touch ran`", "*", "it's", 'say "hi"!', "a\\b;c", "lr=0.1,bs:32"]
PROMPT = "<ready>"


class Bash:
    """`runward` completes for real, but Enter shows the words that it would be given."""

    def __init__(self):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "PS1": PROMPT, "TERM": "dumb", "HISTFILE": ""}
        env |= {"INPUTRC": os.devnull}
        self.terminal = pexpect.spawn(
            "bash", ["--norc"], env=env, encoding="utf-8", timeout=PATIENCE_S
        )
        self.terminal.expect_exact(PROMPT)
        (block,) = (b for b in Page(ROOT / "docs/install.md").blocks if "bash_source" in b.text)
        self.type(block.text.strip())
        self.type("""runward() { printf '%s\\n' "$@" >words; }""")

    def type(self, keys):
        self.terminal.sendline(keys)
        self.terminal.expect_exact(PROMPT)

    def words(self, keys):
        Path("words").unlink(missing_ok=True)
        self.type(f"runward {keys}")
        return Path("words").read_text().splitlines()

    def offers(self, keys):
        """Alt-* puts every offer on the line."""
        return self.words(f"{keys}\x1b*")[len(keys.split(" ")) - 1 :]


@pytest.fixture
def bash(lab, monkeypatch):
    if not shutil.which("bash"):
        pytest.skip("bash is not installed")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(lab.path))
    shell = Bash()
    yield shell
    shell.terminal.close(force=True)


def make_runs(lab, *names):
    """Their journals are folders, so reading one would fail."""
    for name in names:
        (lab.storage / name / "journal/000001.jsonl").mkdir(parents=True)


def test_commands_options_and_choices(bash):
    assert bash.words("sub\t--dry\t") == ["submit", "--dry-run"]
    assert bash.offers("export --fo") == ["--follow", "--format"]
    assert bash.words("ls --kind=sw\t") == ["ls", "--kind=sweep"]


def test_runs_their_trials_and_paths(lab, bash):
    make_runs(lab, "gpt", "grid", "resnet")
    for folder in ("runs/garbage", "runs/grid/trial_00000", "elsewhere"):
        (lab.path / folder).mkdir()
    lab.write("", "job.sh")
    assert bash.offers("why ") == ["gpt", "grid", "resnet"]
    assert bash.words("export r\tgp\t") == ["export", "resnet", "gpt"]
    assert bash.offers("logs -f grid/") == ["grid/trial_00000"]
    assert bash.words("resume ./els\t") == ["resume", "./elsewhere/"]
    assert bash.words("submit jo\t") == ["submit", "job.sh"]


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_a_name_stays_text(lab, bash, quote):
    make_runs(lab, *(f"{index}{name}." for index, name in enumerate(ODD)))
    keys = "".join(f"{quote}{index}\t" for index in range(len(ODD)))
    assert bash.words(f"export {keys}")[1:] == [f"{i}{name}." for i, name in enumerate(ODD)]
    assert not (lab.path / "ran").exists()


def test_a_name_is_completed_from_the_middle(lab, bash):
    make_runs(lab, "my run", "my sweep", "lr=0.1,bs:32")
    assert bash.words("export m\tr\tlr=0.1,bs:\t") == ["export", "my run", "lr=0.1,bs:32"]


def test_schedulers_and_named_clusters(lab, bash):
    lab.write("[clusters.'the lab']\nscheduler = 'slurm'", "runward.toml")
    assert bash.offers("submit --on ") == ["direct", "lsf", "pbs", "sge", "slurm", "the lab"]
    assert bash.words("doctor t\t") == ["doctor", "the lab"]
    lab.write("not toml", "runward.toml")
    assert bash.words("submit --on=sl\t") == ["submit", "--on=slurm"]
