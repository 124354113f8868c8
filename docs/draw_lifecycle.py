"""Redraws the diagram in lifecycle.md from the transition table: python docs/draw_lifecycle.py"""

import re
from pathlib import Path

from runward._model.states import HIDDEN, TERMINAL, TRANSITIONS, State

PAGE = Path(__file__).parent / "reference/lifecycle.md"


def diagram() -> str:
    lines = [f"[*] --> {State.INITIALIZING}"]
    for state, moves in TRANSITIONS.items():
        lines += [f"{state} --> {target}: {why}" for target, why in moves.items()]
    lines += [f"{state} --> [*]" for state in State if state in TERMINAL]
    lines.append("classDef unexported stroke-dasharray: 5 5")
    lines.append(f"class {', '.join(state for state in State if state in HIDDEN)} unexported")
    return "\n    ".join(["stateDiagram-v2", *lines])


def redrawn(page: str) -> str:
    return re.sub(r"(?s)```mermaid\n.*?```", lambda _: f"```mermaid\n{diagram()}\n```", page)


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
