"""What a training function returns comes back whole."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

from runward import runs
from tests.train.kit import NAME, fit, is_open, open_gate


class Loud:
    def __reduce__(self):
        return open_gate, ("unpickled",)


@pytest.mark.parametrize(
    "value",
    [
        {"text": "é" * 3_000_000, "inf": float("inf")},
        {"model": Path("best.pt"), "pair": (1, 2)},
        {1: "a key that is no text"},
        {"large": 2**70, "set": {1}},
    ],
    ids=["large", "a path", "a number as key", "not JSON"],
)
def test_it_is_returned_whole_in_any_process(value):
    assert fit(lambda: value, 2).return_value == value
    assert runs.get(NAME).result().return_value == value


def test_an_array_stays_one():
    returned = fit(lambda: np.arange(1_000_000, dtype="f4")).return_value
    assert (returned.dtype, returned[-1]) == ("f4", 999_999)


def test_nothing_is_unpickled_until_it_is_asked_for(lab):
    result = fit(lambda: Loud())
    repr(result), result._repr_html_(), lab.export(NAME), lab.cli("status", NAME)
    assert not is_open("unpickled")
    assert result.return_value is None
    assert is_open("unpickled")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_pickle_is_not_opened(lab):
    result = fit(lambda: Loud())
    [file] = (lab.storage / NAME).glob("*.pickle")
    os.chown(file, 4321, 4321)
    with pytest.raises(RuntimeError, match="another user's pickle"):
        _ = result.return_value
    assert not is_open("unpickled")


def test_a_value_that_cannot_be_pickled_says_so_and_the_run_is_finished(capsys):
    result = fit(lambda: threading.Lock())
    assert result.status == "FINISHED"
    assert "can't be pickled" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="the lock that the function returned can't be pickled"):
        _ = result.return_value


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses_of_numpys_array_stay_what_they_are():
    import numpy as np

    arrays = [np.matrix([[1]]), np.arange(2).view(np.recarray), np.ma.array([1, 2], mask=[0, 1])]
    for number, array in enumerate(arrays):
        result = fit(lambda config: config["array"], config={"array": array}, name=f"r{number}")
        assert type(result.return_value) is type(array)
