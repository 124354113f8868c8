from docs.draw_lifecycle import PAGE, diagram
from runward._model.checkpoints import CheckpointStatus
from runward._model.states import State


def test_the_diagram_is_that_of_the_transition_table():
    assert f"```mermaid\n{diagram()}\n```" in PAGE.read_text(), "run python docs/draw_lifecycle.py"


def test_the_tables_explain_every_state_and_checkpoint_status():
    rows = [line for line in PAGE.read_text().splitlines() if line.startswith("| ")]
    explained = {name for row in rows for name in row.split("|")[1].strip().split(", ")}
    assert explained >= {*State, *CheckpointStatus}
