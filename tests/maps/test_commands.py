"""`runward map`, and maps of commands."""

import subprocess
import sys
from pathlib import Path

import pytest

from runward import runs
from runward.jobs import Map, MapFailedError
from support import eventually

pytestmark = pytest.mark.usefixtures("lab")


def test_items_are_read_as_people_save_them_and_stay_one_argument(lab):
    items = ["a b.txt", "$(touch x); é", "-n"]
    Path("items.txt").write_bytes("\ufeff{}\r\n\r\n{}\r\n{}".format(*items).encode())
    lab.cli("map", "--name", "map", "--items", "items.txt", "--", "printf", "<%s>", "{}")
    assert [value.stdout for value in runs.get("map").values()] == [f"<{x}>" for x in items]
    assert lab.cli("logs", "map", "--task", "a b.txt").output == "<a b.txt>"
    assert "[-n] <-n>\n" in lab.cli("logs", "map").output
    assert "no task 'other'" in lab.cli("logs", "map", "--task", "other", expect=2).output


def test_items_come_from_standard_input_and_a_failure_is_named(lab):
    lab.write("import sys; print('saw', sys.argv[1]); 1 / int(sys.argv[1])", "task.py")
    argv = [sys.executable, "-m", "runward", "map", "--name", "map", "python", "task.py", "{}"]
    ended = subprocess.run(argv, input="1\n0\n2\n", text=True, capture_output=True, check=False)
    assert (ended.returncode, "ZeroDivisionError" in ended.stderr) == (1, True)
    assert "1 task (0): " in lab.cli("status", "map", expect=None).output
    assert runs.get("map").values()[2].stdout == "saw 2\n"


@pytest.mark.parametrize(
    ("content", "said"), [(b"\r\n", "no item"), ("a".encode("utf-16"), "UTF-8")]
)
def test_a_file_without_readable_items_is_refused(lab, content, said):
    Path("items.txt").write_bytes(content)
    assert said in lab.cli("map", "--items", "items.txt", "echo", "{}", expect=2).output


def test_a_command_s_value_is_its_status_and_output():
    (value,) = Map(["sh", "-c", "echo out $0; echo err >&2", "{}"], [7]).run()
    assert (value.returncode, value.stdout, value.stderr) == (0, "out 7\n", "err\n")
    assert value.args[-1] == "7"


def test_a_command_s_output_is_all_its_own():
    script = "echo a $0; echo b $0 >/dev/stdout; (sleep 0.1; echo c $0) & yes | head -1"
    values = Map(["sh", "-c", script], [1, 2], max_workers=1).run()
    assert [sorted(value.stdout.splitlines()) for value in values] == [
        [f"a {item}", f"b {item}", f"c {item}", "y"] for item in (1, 2)
    ]
    assert [value.stderr for value in values] == ["", ""]


def test_an_item_that_is_not_utf_8_is_passed_on_as_it_is(lab):
    Path("items").write_bytes(b"caf\xe9\n")
    lab.cli("map", "--name", "map", "--items", "items", "echo")
    assert runs.get("map").values()[0].stdout.encode(errors="surrogateescape") == b"caf\xe9\n"


def test_a_broken_json_file_among_the_items_can_be_mended(lab):
    lab.write("import json, sys; print(json.load(open(sys.argv[1])))", "read.py")
    for name, text in {"a.json": "1", "b.json": "{", "items": "a.json\nb.json"}.items():
        lab.write(text, name)
    lab.cli("map", "--name", "map", "--items", "items", "python", "read.py", expect=1)
    lab.write("2", "b.json")
    lab.cli("resume", "map")
    assert [value.stdout for value in runs.get("map").values()] == ["1\n", "2\n"]


def test_a_placeholder_of_gnu_parallel_is_refused(lab):
    lab.write("a.txt", "items")
    told = lab.cli("map", "--items", "items", "cp", "{}", "{.}.bak", expect=2).output
    assert "{.} stands for nothing" in told


def test_doubled_braces_stand_for_the_text():
    words = ["{{}}", '{"a":{{}},"b":"{}"}', "{{.}}", "{{name}}"]
    (value,) = Map(["echo", *words], ["{{}}"]).run()
    assert value.stdout == '{} {"a":{},"b":"{{}}"} {.} {{name}}\n'
    Path("found").touch()
    (value,) = Map(["sh", "-c", 'find "$0" -exec echo at {{}} +'], ["found"]).run()
    assert value.stdout == "at found\n"


@pytest.mark.parametrize(
    ("command", "flawed", "fixed"),
    [
        (["./task"], "#!/bin/sh\n[ $1 = 1 ]", "#!/bin/sh\n"),
        (["sh", "task.sh"], "[ $1 = 1 ]", "true"),
        (["python", "task.py"], "import sys; assert sys.argv[1] == '1'", "pass"),
    ],
)
def test_resume_says_that_the_values_are_from_before_an_edit(lab, command, flawed, fixed):
    script, warning = Path(command[-1]), "1 task ended before the code was edited"
    script.touch(0o755)
    script.write_text(flawed)
    with pytest.raises(MapFailedError):
        Map(command, [1, 2], name="map").run()
    assert warning not in lab.cli("resume", "map", expect=1).output
    script.write_text(fixed)
    assert warning in lab.cli("resume", "map").output


def test_an_edit_of_a_shell_script_reaches_no_task_until_a_resume(lab):
    Path("task.sh").write_text("touch began; until [ -e go ]; do sleep 0.05; done; echo old")
    run = Map(["sh", "task.sh"], [1, 2], name="map", max_workers=1).start()
    eventually(Path("began").exists)
    Path("saved").write_text("echo new")
    Path("saved").replace("task.sh")
    Path("go").touch()
    assert run.wait() == "ERRORED"
    assert "task.sh has changed" in run.values().errors[1].failure.message
    assert "1 task ended before the code was edited" in lab.cli("resume", "map").output
    assert [value.stdout for value in run.values()] == ["old\n", "new\n"]


def test_resume_of_an_aborted_map_tells_of_an_edited_shell_script(lab):
    Path("task.sh").write_text("[ $1 = 1 ] || exec sleep 1000")
    run = Map(["sh", "task.sh"], [1, 2], name="map", max_workers=1).start()
    eventually(lambda: run.export()["tasks"]["done"])
    run.abort()
    assert run.wait() == "ABORTED"
    Path("task.sh").write_text("true")
    assert "1 task ended before the code was edited" in lab.cli("resume", "map").output
