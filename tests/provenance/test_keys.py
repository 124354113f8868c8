"""Keys are used, and neither copied nor shown."""

import json

import pytest

from runward import runs, train, tune
from runward._values.keys import config_without_keys
from tests.provenance.kit import show

pytestmark = pytest.mark.usefixtures("lab")


def test_files_named_like_keys_are_read_but_not_copied(lab):
    keys = ("keys.yaml", "wandb_key.json", "api_key.yaml", "kaggle.json", "secrets/a/db.yaml")
    plain = ("sort_keys.yaml", "special_tokens.yaml", "keys.py", "password_model/config.yaml")
    for name in (*keys, *plain):
        (lab.path / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.path / name).write_text("hunter2" if name in keys else "")
    script = lab.write(f"assert {{open(name).read() for name in {keys}}} == {{'hunter2'}}")
    lab.cli("run", "--name=r", script, "--config", "keys.yaml")
    show("r", "--code", str(out := lab.path / "out"))
    assert [name for name in (*keys, *plain) if (out / name).exists()] == [*plain]


HARMLESS = ["--max-tokens", "5", "--tokenizer", "bpe", "--key", "value"]


def test_a_config_loses_its_keys_and_nothing_else():
    def config(key):
        return {
            "wandb": {"key": key, "api_key": key},
            "hub/token": key,
            "db": [f"postgres://{key}@example.org/a", f"https://example.org/a?{key}"],
            "flags": ["--password", key, *HARMLESS],
            "PAD_TOKEN": "<pad>",
            "sort_key": "loss",
            "max_tokens": 5,
            "secret": True,
            "data": ["abfs://box@account/a", "https://example.org/a?split=train"],
        }

    assert config_without_keys(config("hunter:2")) == config("HIDDEN")


def is_private(lab, name):
    return not (lab.storage / name).stat().st_mode & 0o077


def test_a_script_gets_its_keys_and_no_reader_does(lab):
    script = lab.write("import sys; assert 'HIDDEN' not in str(sys.argv); print(len(sys.argv))")
    for name, key in (("a", "hunter2"), ("b", "hunter3")):
        keys = ["--db", f"postgres://u:{key}@example.org/{name}", "--api-key", key]
        lab.cli("run", "--name", name, script, *keys, *HARMLESS)
    lab.cli("run", "--name=plain", script, *HARMLESS)
    assert [is_private(lab, name) for name in ("a", "plain")] == [True, False]
    refused = lab.cli("run", "--name=a", script, *keys, *HARMLESS, expect=2).output
    assert "api-key has changed" in refused
    shown = show("a").stdout
    assert " ".join(HARMLESS) in " ".join(shown.split())
    compared = lab.cli("compare", "a", "b", "plain").output
    assert "HIDDEN@example.org/b" in compared
    assert "hunter" not in refused + shown + compared + json.dumps(runs.get("a").export())


def test_a_sweep_s_keys_stay_out_of_its_export_and_its_bucket(lab):
    (bucket := lab.path / "bucket").mkdir()
    grid = tune.Tuner(
        lambda config: {"length": len(config["hub"]["token"])},
        param_space={"hub": {"token": "hunter2"}, "lr": tune.grid_search([1])},
        run_config=train.RunConfig("s", storage_path=f"local://{bucket}"),
    ).fit()
    assert (grid[0].config["hub"]["token"], grid[0].metrics["length"]) == ("hunter2", 7)
    told = [
        json.dumps(runs.get(name).export()) + show(name).stdout for name in ("s", "s/trial_00000")
    ]
    told += [grid._repr_html_(), grid[0]._repr_html_()]
    told += (path.read_text() for path in bucket.rglob("*") if path.is_file())
    assert ([text for text in told if "hunter" in text], is_private(lab, "s")) == ([], True)
