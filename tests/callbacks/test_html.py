import textwrap
from xml.etree import ElementTree

from msgspec.structs import replace

from runward import runs, tune
from runward._core.tree import RunTree
from runward._store.finding import find_run
from runward._store.snapshot import Snapshot
from support import PATIENCE_S
from tests.train.test_notebook import notebook  # noqa: F401

MARKUP = "<img src=x onerror=alert(1)>$a$"
OUR_TAGS = {"div", "p", "strong", "code", "table", "thead", "tbody", "tr", "th", "td"}


def shown(notebook, source):  # noqa: F811
    """The HTML that a cell's value is shown as."""
    client = notebook._client
    request = client.execute(textwrap.dedent(source))
    while True:
        message = client.get_iopub_msg(timeout=PATIENCE_S)
        if message["parent_header"].get("msg_id") == request:
            assert message["msg_type"] != "error", message["content"]
            if message["msg_type"] == "execute_result":
                return message["content"]["data"]["text/html"]


def rows_of(html):
    page = ElementTree.fromstring(html)
    assert {element.tag for element in page.iter()} <= OUR_TAGS
    assert all(e.tag == "code" for e in page.iter() if MARKUP in (e.text or ""))
    assert html.count("color:") == html.count("color:inherit")
    return [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]


def test_results_render_in_a_kernel_without_pandas_and_text_stays_text(notebook):  # noqa: F811
    notebook.run(f"import sys; sys.modules['pandas'] = None; text = {MARKUP!r}")
    result = shown(
        notebook,
        """
        def work():
            train.report({"loss": 0.123456, text: text}, saved(step=1), validation=True)
        def validate(checkpoint):
            raise ValueError(text)
        fit(work, config={"model": {"name": text}}, validate=validate, name=text)
        """,
    )
    rows = rows_of(result)
    assert ["loss", "0.1235"] in rows
    assert [MARKUP, MARKUP] in rows
    assert ["model/name", MARKUP] in rows
    assert ["checkpoint_000000", "0.1235", MARKUP] in rows
    assert ["checkpoint_000000", f"ValueError: {MARKUP}"] in rows

    grid = shown(
        notebook,
        """
        from runward import tune
        def trial(config):
            assert config["x"], text
            return {"score": config["x"] * 10}
        tune.Tuner(
            trial,
            param_space={text: text, "x": tune.grid_search([1, 0, 2])},
            tune_config=tune.TuneConfig(metric="score", mode="max"),
        ).fit()
        """,
    )
    assert rows_of(grid)[-6:] == [
        ["trial", "status", "score", "config/x", f"config/{MARKUP}"],
        ["trial_00002", "FINISHED", "20", "2", MARKUP],
        ["trial_00000", "FINISHED", "10", "1", MARKUP],
        ["trial_00001", "ERRORED", "", "0", MARKUP],
        ["failed", "first", "cause"],
        ["1", "trial_00001", f"rank 0 raised AssertionError: {MARKUP}"],
    ]


def test_a_page_stays_small_however_many_trials_and_metrics_there_are():
    wide = {f"metric {n}": "long " * 100 for n in range(100)}
    tune.Tuner(lambda _: wide, param_space=wide, run_config=tune.RunConfig(name="sweep")).fit()
    assert "and 82 more" in runs.get("sweep").result()[0]._repr_html_()

    snapshot = Snapshot.read(find_run("sweep"))
    trial = snapshot.trials["trial_00000"]
    many = dict(snapshot.tree) | {f"trial_{n:05d}": trial for n in range(10_000)}
    large = Snapshot(snapshot.folder, replace(snapshot.journal, tree=RunTree(many)), held=False)
    html = tune.ResultGrid(large)._repr_html_()
    assert "and 9,980 more" in html
    assert len(html) < 100_000
