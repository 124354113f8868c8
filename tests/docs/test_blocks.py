"""A page's Python blocks run in order as one script, and so do its shell blocks."""

import json
import re
import shutil
import sys
import textwrap
import tomllib

import pytest

from clusters.fixtures import unavailable
from runward import runs
from runward.backends._named import named_clusters
from support import eventually
from tests.docs.desk import desk_for, marks_for
from tests.docs.pages import PAGES, ROOT
from tests.docs.stages import FILES, SERVERS, STAGES, Stage

INTERPRETERS = {"python": [sys.executable], "sh": ["bash", "-e", "-o", "pipefail"]}
CHECKED = {*INTERPRETERS, "json", "toml", "yaml"}
NOT_CODE = {"", "text", "diff", "mermaid"}


def scripts():
    for page in PAGES:
        for language in INTERPRETERS:
            if code := "\n".join(page.texts(language)):
                marks = marks_for(code)
                yield pytest.param(
                    page.name, language, code, id=f"{page.name}-{language}", marks=marks
                )


def each_block(language):
    blocks = ((page, text) for page in PAGES for text in page.texts(language))
    return pytest.mark.parametrize("text", [pytest.param(t, id=page.name) for page, t in blocks])


def in_background(line):
    """A server is left running once it answers, and ends with the test."""
    for command, probe in SERVERS.items():
        if line.startswith(command):
            return (
                f"{{ {line}\n}} >served 2>&1 &\n"
                f"until {probe}; do kill -0 $! || {{ cat served; exit 1; }}; sleep 0.2; done"
            )
    return line


@pytest.mark.parametrize(("page", "language", "code"), list(scripts()))
def test_the_page_runs(request, page, language, code):
    assert "pip install" not in code, "it would change this environment: see tests/install"
    desk, stage = desk_for(code, request), STAGES.get((page, language))
    for name, content in FILES.items() if stage else ():
        desk.write(name, content).chmod(0o755)
    stage = stage or Stage()
    for theirs, ours in stage.site.items():
        assert theirs in code
        code = code.replace(theirs, ours)
    if language == "sh":
        # Without --fail, curl takes a refusal for success.
        lines = code.replace("curl ", "curl --fail ").splitlines()
        code = "\n".join(map(in_background, lines))

    parts = (textwrap.dedent(stage.before), code, textwrap.dedent(stage.after))
    script = desk.write("page.py" if language == "python" else "page.sh", "\n".join(parts))
    interpreter = ["runward", "run"] if stage.in_a_worker else INTERPRETERS[language]
    desk.start(*interpreter, script).wait(0)

    if stage.finished is not None:
        eventually(lambda: len(runs.find(storage_path=desk.storage)) >= stage.finished, "the runs")
        found = runs.find(storage_path=desk.storage)
        eventually(lambda: all(run.export()["exit_code"] for run in found), "the runs to end")
        assert [run.status for run in found] == ["FINISHED"] * stage.finished


def test_no_block_is_passed_over_in_silence():
    for page in PAGES:
        assert page.path.read_text().count("```") == 2 * len(page.blocks), page.name
        for block in page.blocks:
            assert block.excuse or block.language in CHECKED | NOT_CODE, (page.name, block)
            for test in re.findall(r"tests/[\w/]+(?:\.py)?", block.excuse or ""):
                assert (ROOT / test).exists(), (page.name, block.excuse)
    assert STAGES.keys() <= {script.values[:2] for script in scripts()}


@each_block("json")
def test_json_is_an_object_on_each_line(text):
    for line in text.splitlines():
        assert isinstance(json.loads(line.replace(", ...}", "}")), dict)


@each_block("toml")
def test_toml_names_clusters_or_a_plugin(lab, monkeypatch, text):
    if text.startswith("[project.entry-points."):
        assert scheduler_plugged_in_by(lab, text) == "MyScheduler"
    else:
        monkeypatch.setenv("XDG_CONFIG_HOME", str(lab.path))
        lab.write(text, "runward.toml")
        assert (
            list(named_clusters()) == re.findall(r"^\[clusters\.(\w+)\]", text, re.MULTILINE) != []
        )


def scheduler_plugged_in_by(lab, text):
    ((group, entries),) = tomllib.loads(text)["project"]["entry-points"].items()
    (lab.path / "my_package-1.dist-info").mkdir()
    lab.write(f"[{group}]\nmine = {entries['mine']}", "my_package-1.dist-info/entry_points.txt")
    slurm = "from runward.schedulers._slurm import Slurm"
    lab.write(f"{slurm}\nclass MyScheduler(Slurm): ...", "my_package.py")
    source = "from runward import schedulers; print(type(schedulers.get('mine')).__name__)"
    return lab.python(source).output.strip()


@each_block("yaml")
def test_yaml_configures_prometheus(lab, text):
    if not shutil.which("promtool"):
        unavailable("promtool not installed: run .ci/install-schedulers")
    shutil.copy(ROOT / "src/runward/_dashboard/monitoring/alerts.yml", lab.path)
    token = lab.write("secret", "token")
    config = lab.write(text.replace("/home/me/.runward-token", str(token)), "prometheus.yml")
    assert "3 rules found" in lab.start("promtool", "check", "config", config).wait(0).output
