"""Running commands in this process, and holding their output against the schema."""

import json
from pathlib import Path

from click.testing import CliRunner
from jsonschema import Draft202012Validator

from runward._cli import main

SCHEMA = json.loads((Path(__file__).parents[2] / "docs" / "export.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)


def cli(*arguments, expect=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result


def parse(text):
    """The whole lines of `text`, each of them strict JSON that fits the schema."""
    lines = [json.loads(line, parse_constant=_refuse) for line in text.split("\n")[:-1]]
    for line in lines:
        VALIDATOR.validate(line)
    return lines


def exported(*arguments):
    return parse(cli("export", *arguments).stdout)


def journal(storage, name):
    return storage / name / "journal" / "000001.jsonl"


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
