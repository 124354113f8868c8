"""How a program talks to its benchmark: notes in a file, and files that say when to go on."""

import json
import os
import sys
import time

FOLDER = os.environ["BENCH_FOLDER"]
_NOTES = os.path.join(FOLDER, "notes.jsonl")


def config():
    return json.loads(sys.argv[1])


def note(**values):
    with open(_NOTES, "a") as file:
        file.write(json.dumps(values) + "\n")


def count(key):
    with open(_NOTES) as file:
        return sum(f'"{key}":' in line for line in file)


def hold(name, meanwhile=lambda: time.sleep(0.05)):
    """Stay here while the benchmark looks."""
    note(**{name: os.getpid()})
    while not os.path.exists(os.path.join(FOLDER, name)):
        meanwhile()
