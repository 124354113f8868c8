import itertools
import sys
from contextlib import suppress

from runward._os.frames import why_closed


def test_a_generator_can_tell_a_break_from_an_exception():
    verdicts = []

    def steps():
        try:
            yield from itertools.count()
        except GeneratorExit:
            verdicts.append(why_closed(sys._getframe()).name)

    def wrapped():
        for step in steps():  # noqa: UP028
            yield step

    def returning(source):
        for _ in source():
            return

    for source in (steps, wrapped, lambda: enumerate(steps())):
        for _ in source():
            break
        returning(source)
        for _ in itertools.islice(source(), 2):
            pass
        with suppress(ZeroDivisionError):
            for _ in source():
                for _ in (1 / 0 for _ in "x"):
                    pass
        with suppress(ZeroDivisionError):
            for _ in source():
                verdicts.append(1 / 0)
        with suppress(SystemExit):
            for _ in source():
                sys.exit()
    assert verdicts == ["BREAK", "BREAK", "NEXT", "NEXT", "OTHER", "OTHER"] * 3
