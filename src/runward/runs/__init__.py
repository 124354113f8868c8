"""Find runs and steer them, from any process."""

from runward._model.exit_codes import ExitCode
from runward.runs._comparing import dataframe
from runward.runs._run import Run, find, get

__all__ = ["ExitCode", "Run", "dataframe", "find", "get"]
