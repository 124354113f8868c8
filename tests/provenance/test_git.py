"""What is asked of git, on real repositories."""

import os
import shutil

import pytest

from runward._model.provenance import GitProblem
from runward._os import git as ours
from runward._store.code.frozen.kinds import may_be_secret
from support import eventually, is_alive
from tests.provenance.kit import commit, git


def describe(folder, main="train.py"):
    return ours.describe(str(folder), str(folder / main), may_be_secret)


@pytest.mark.parametrize(
    ("url", "stored"),
    [
        ("https://me:key@example.org/a/b.git", "https://example.org/a/b.git"),
        ("https://key@example.org/a/b.git", "https://example.org/a/b.git"),
        ("https://me:k/e@y@example.org/a", "https://example.org/a"),
        ("https://example.org/a?token=key#key", "https://example.org/a"),
        ("https://example.org/a?token=k@ey", ""),
        ("https://me:k?ey@example.org/a", ""),
        ("ssh://git:key@example.org:22/a", "ssh://example.org:22/a"),
        ("git@example.org:a/b.git", "git@example.org:a/b.git"),
        ("ext::sshpass -p key ssh example.org", ""),
        ("/srv/project.git", "/srv/project.git"),
    ],
)
def test_a_remote_is_stored_without_credentials(url, stored):
    assert ours.without_credentials(url) == stored


def test_the_diff_applies_whatever_the_config_and_has_no_secrets(tmp_path):
    keys = (".env", "prod.env", "secrets/db.yaml", "tls.pem", "api_key.txt")
    others = {"train.py": "old\n", "gone.py": "x\n", "*": "x\n", "large.csv": "", "w.bin": ""}
    first = commit(tmp_path, dict.fromkeys(keys, "hunter1\n") | others)
    for option in ("diff.noprefix=true", "color.ui=always", "diff.external=false"):
        git(tmp_path, "config", *option.split("="))
    for name in (*keys, "untracked.txt"):
        (tmp_path / name).write_text("hunter2\n")
    wanted = {"train.py": b"new\n", "*": b"y\n", "w.bin": b"\0\1", os.fsdecode(b"\xff.py"): b"z\n"}
    for name, data in (wanted | {"large.csv": b"x" * (ours.MAX_FILE_BYTES + 1)}).items():
        (tmp_path / name).write_bytes(data)
    git(tmp_path, "add", os.fsdecode(b"\xff.py"))
    (tmp_path / "gone.py").unlink()
    index = (tmp_path / ".git/index").read_bytes()

    found, diff = describe(tmp_path)
    assert (tmp_path / ".git/index").read_bytes() == index
    assert (found.commit, found.branch, found.changed_count) == (first, "main", 11)
    assert (sorted(found.withheld), found.untracked) == (sorted(keys), ("untracked.txt",))
    assert found.is_cut
    assert b"hunter" not in diff
    git(tmp_path, "reset", "-q", "--hard")
    git(tmp_path, "apply", input=diff)
    assert {name: (tmp_path / name).read_bytes() for name in wanted} == wanted
    assert not (tmp_path / "gone.py").exists()


def test_a_long_diff_is_cut_between_files(tmp_path):
    commit(tmp_path, {"a.py": "x\n", "b.txt": "line\n" * ours.MAX_DIFF_BYTES})
    (tmp_path / "a.py").write_text("y\n")
    (tmp_path / "b.txt").unlink()
    found, diff = describe(tmp_path)
    assert (found.is_cut, found.problem) == (True, None)
    assert diff.endswith(b"-x\n+y\n")


def test_a_program_that_git_ignores_is_named_as_untracked(tmp_path):
    commit(tmp_path, {".gitignore": "scratch\ndata\n"})
    for name in ("scratch", "data"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").touch()
    assert describe(tmp_path, "scratch/train.py")[0].untracked == ("scratch/",)


def test_a_repository_with_no_commit_or_a_broken_one_says_so(tmp_path):
    git(tmp_path, "init", "-q")
    found, diff = describe(tmp_path)
    assert (found.commit, found.problem, diff) == ("", None, b"")
    (tmp_path / ".git/HEAD").write_text("nonsense")
    found, _ = describe(tmp_path)
    assert (found.problem, found.changed_count) == (GitProblem.REFUSED, None)


def test_none_of_the_repository_s_programs_is_run(tmp_path):
    names = {"train.py": "a\n", "keys.yaml": "a\n", "same.yaml": "a\n"}
    commit(tmp_path, names | {".gitattributes": "*.yaml filter=my.crypt\n"})
    for option in ("filter.my.crypt.clean", "filter.my.crypt.process", "core.fsmonitor"):
        git(tmp_path, "config", option, "touch ran; false")
    git(tmp_path, "config", "filter.my.crypt.required", "true")
    (tmp_path / "train.py").write_text("b\n")
    (tmp_path / "keys.yaml").write_text("hunter2\n")
    os.utime(tmp_path / "same.yaml", (0, 0))
    found, diff = describe(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert (found.changed, found.filtered, found.problem) == (("train.py",), ("keys.yaml",), None)
    assert (diff.endswith(b"-a\n+b\n"), b"hunter" in diff) == (True, False)


def test_a_slow_git_is_ended_and_leaves_the_commit(tmp_path, monkeypatch):
    first = commit(tmp_path, {"train.py": "a\n"})
    slow = f'case "$*" in *status*) sleep 500 & echo $! >{tmp_path}/pid; wait;; esac'
    (tmp_path / "git").write_text(f'#!/bin/sh\n{slow}\nexec {shutil.which("git")} "$@"')
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(ours, "LIMIT_S", 2.0)
    found, _ = describe(tmp_path)
    assert (found.commit, found.problem, found.changed_count) == (first, GitProblem.TOO_SLOW, None)
    eventually(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_a_home_folder_of_settings_is_no_project(tmp_path, monkeypatch):
    commit(tmp_path, {"project/train.py": ""})
    assert ours.repository_of(str(tmp_path / "project/train.py")) == str(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ours.repository_of(str(tmp_path / "project/train.py")) is None
