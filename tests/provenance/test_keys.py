"""Keys are used, and neither copied nor shown."""

import pytest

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
