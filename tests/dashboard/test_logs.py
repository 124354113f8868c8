import io
import sys

from tqdm import tqdm

from runward._dashboard.tails import tail_of
from runward._os.terminal import Terminal, without_codes

LINK = "\x1b]8;id=1;file:///a.py\x1b\\a.py\x1b]8;;\x1b\\"
PEAK_OF_LOGS = """
import atexit, os, sys, tracemalloc
from runward._cli import main

sys.stdout = open(os.devnull, "w")
atexit.register(lambda: print(tracemalloc.get_traced_memory()[1], file=sys.stderr))
tracemalloc.start()
main(["logs", *sys.argv[1:]])
"""


def test_bars_leave_one_line_and_push_no_other_out_however_the_log_grows(tmp_path):
    file = io.StringIO("first\n")
    file.seek(0, io.SEEK_END)
    settings = {"file": file, "mininterval": 0, "bar_format": "{desc}{n}" + " " * 500}
    for epoch in tqdm(range(2), "epoch ", **settings):
        for _ in tqdm(range(300), "batch ", leave=False, **settings):
            pass
        tqdm.write(f"loss {epoch}", file=file)
    data, grown, whole = file.getvalue().encode(), tmp_path / "grown", tmp_path / "whole"
    whole.write_bytes(data)
    cuts = [data.index(b"\n\rbatch") + 1, *range(7919, len(data), 7919), len(data)]
    for cut in cuts:
        grown.write_bytes(data[:cut])
        tail_of(grown, 0)
    for path in (grown, whole):
        text, is_whole = tail_of(path, 0)
        assert [line.strip() for line in text.splitlines()] == [
            "first",
            "loss 0",
            "loss 1",
            "epoch 2",
        ]
        assert is_whole


def test_a_link_leaves_its_text_wherever_it_is_cut():
    data = f"\x1b]0;a title\x07\x1b(B{LINK}:3\n".encode()
    for cut in range(len(data)):
        terminal = Terminal()
        assert terminal.feed(data[:cut]) + terminal.feed(data[cut:]) == ["a.py:3"]
    assert without_codes(f"\x1b[1;31m{LINK}\x1b[0m and \x1b[3") == "a.py and "


def test_a_huge_line_is_printed_in_bounded_memory(site, lab):
    log = site.copy("sweep", "endless") / "trial_00000/logs/rank-0.log"
    log.parent.mkdir(exist_ok=True)
    log.write_bytes(b"x" * 40_000_000)
    peak = lab.start(sys.executable, "-c", PEAK_OF_LOGS, log.parents[2], "--rank", "0").wait(0)
    log.write_bytes(b"one\n\ntwo")
    assert int(peak.output) < 25_000_000
    printed = lab.cli("logs", log.parents[2], "--rank", "0").output
    assert printed == "[trial_00000] one\n[trial_00000] \n[trial_00000] two\n"
