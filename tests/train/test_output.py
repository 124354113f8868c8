"""Following a growing file, and reading output as a terminal shows it."""

import io
import os
import subprocess
import sys

import pytest
from tqdm import tqdm

from runward._os.terminal import MAX_LINE_CHARS, Terminal, without_colour
from runward._store.follower import FileFollower
from tests.train.kit import fit


def screen_text(data):
    terminal = Terminal()
    return without_colour("\n".join(terminal.feed(data) + terminal.finish()))


def byte_by_byte(data):
    terminal = Terminal()
    lines = [line for byte in data for line in terminal.feed(bytes([byte]))]
    return without_colour("\n".join(lines + terminal.finish()))


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("a\n\nb", "a\n\nb"),
        ("a\r\nb\r\n", "a\nb"),
        ("10%\r100%\r", "100%"),
        ("\x1b[32mgrün\r\x1b[0m\n", "grün"),
        ("\x1b[?25lworking\r\x1b[K\ndone\n", "\ndone"),
        ("\router 1\n\rinner\x1b[A\router 2\nnext\n", "outer 2\nnext"),
    ],
)
def test_lines_are_as_a_person_saw_them_however_they_arrive(written, seen):
    assert screen_text(written.encode()) == seen
    assert byte_by_byte(written.encode()).endswith(seen)


def test_nested_bars_leave_only_the_outer_bar():
    file = io.StringIO()
    settings = {"file": file, "mininterval": 0, "bar_format": "{desc}{n}"}
    for _ in tqdm(range(3), "epoch ", **settings):
        for _ in tqdm(range(20), "batch ", leave=False, **settings):
            pass
    data = f"{file.getvalue()}done\n".encode()
    assert screen_text(data) == "epoch 3\ndone"
    assert byte_by_byte(data) == "epoch 0\nepoch 3\ndone"


def test_a_line_that_never_ends_is_broken():
    assert Terminal().feed(b"x" * (MAX_LINE_CHARS + 1)) == ["x" * (MAX_LINE_CHARS + 1)]


def test_one_ranks_log_is_printed_as_written_and_all_logs_as_seen(lab):
    written = b"\x1b[32m10%\r100%\x1b[0m\r\n\xff last\n"
    path = fit(lambda: os.write(1, written)).path
    command = [sys.executable, "-m", "runward", "logs", path, "--rank", "0"]
    assert subprocess.check_output(command) == written
    assert lab.cli("logs", path).output == "[rank 0] 100%\n[rank 0] \ufffd last\n"


def test_a_follower_waits_for_the_file_and_for_whole_lines(tmp_path):
    path = tmp_path / "lines"
    follower = FileFollower(path)
    assert follower.read_lines() == []
    path.write_bytes(b"one\n\0\0\0\nthr")
    assert follower.read_lines(stop_at_zeros=True) == [b"one\n"]
    path.write_bytes(b"one\ntwo\nthr")
    assert follower.read_lines(stop_at_zeros=True) == [b"two\n"]
    assert list(follower.read_chunks()) == [b"thr"]
