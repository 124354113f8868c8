"""A command line as a sweep's trainable."""

import os
import re
from collections.abc import Sequence

from runward._core.children.search import Config
from runward._model.errors import UsageError
from runward._model.retry import RetryPolicy
from runward._model.spec import Printout, Resources
from runward._values import placeholders
from runward._values.arguments import closest, instance, optional, texts
from runward._values.unsupported import unsupported
from runward.train import ScalingConfig
from runward.train._config import resources_of
from runward.train._scripts import script_of
from runward.tune._space.containers import contents, is_section, join

_OWN = (placeholders.TRIAL, placeholders.TRIAL_DIR)
_FORMATTED = re.compile(rf"(?<!\$)\{{({placeholders.NAME}):[\d.,<>+]*[defg%]\}}")


@unsupported()
class Command:
    """A command that a `Tuner` runs once for each config, with no shell.

    Each `{name}` in it is replaced by that value of the config, `{trial}` by the trial's name, and
    `{trial_dir}` by a folder of the trial's own. Write `{{name}}` for the text `{name}`. Unless the
    script calls `report()`, the sweep's metric is read from what it prints.

    Args:
        argv: Such as `["python", "train.py", "--lr", "{lr}"]`.
        scaling_config: The workers of each trial, which get torchrun's variables. By default, one.
        metric_regex: Finds the metric in a line, in its only group. Named groups can find several.
    """

    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        *,
        scaling_config: ScalingConfig | None = None,
        metric_regex: str | None = None,
    ) -> None:
        if isinstance(argv, str) or not argv:
            raise UsageError(f'give Command a list such as ["python", "train.py"], not {argv!r}')
        if len(argv) == 1 and " " in (only := os.fspath(argv[0])) and not os.path.exists(only):
            raise UsageError(f"there is no shell to split {only!r}: give each word by itself")
        self._script = script_of(texts("each word of the command", argv))
        scaling = instance("scaling_config", scaling_config or ScalingConfig(), ScalingConfig)
        self._resources: Resources = resources_of(scaling)
        self._pattern = optional(_pattern, "metric_regex", metric_regex)
        self._retry: RetryPolicy | None = None

    def __repr__(self) -> str:
        return f"Command({list(self._script.argv)!r})"

    def _check(self, names: Sequence[str], *, are_all: bool) -> None:
        """`names` are the sweep's parameters. A searcher of the user's may have further ones."""
        used = placeholders.names_in(self._script.argv)
        if taken := next((name for name in names if name in _OWN), None):
            raise UsageError(
                f"{{{taken}}} is filled in by runward: give the parameter another name"
            )
        for found in filter(None, map(_FORMATTED.search, self._script.argv)):
            if found[1] in names:
                raise UsageError(f"write {{{found[1]}}} for {found[0]}: a value is passed whole")
        unused = [name for name in names if not any(_is_within(name, each) for each in used)]
        for name in used if are_all else ():
            if name not in _OWN and not any(_is_within(each, name) for each in names):
                close = closest(name, [*names, *_OWN])
                advice = f"did you mean {{{close}}}?" if close else "add one."
                raise UsageError(
                    f"the command has {{{name}}}, but there is no such parameter: {advice} If the "
                    f"braces are the script's own, write {{{{{name}}}}}"
                )
        if unused:
            raise UsageError(
                f"the parameter {unused[0]!r} would change nothing: put {{{unused[0]}}} in the "
                "command, where its value is to go"
            )

    def _printout(self, metrics: Sequence[str]) -> Printout | None:
        """`metrics` are those that the sweep needs, the one that it ranks on first."""
        if self._pattern is None:
            return Printout(tuple(metrics)) if metrics else None
        named = self._pattern.groupindex
        if not metrics or (named and metrics[0] not in named):
            wanted = f"a group (?P<{metrics[0]}>...)" if metrics else "a metric and a mode"
            raise UsageError(f"with the metric's regex {self._pattern.pattern!r}, give {wanted}")
        return Printout(tuple(metrics), self._pattern.pattern)


def parameters_of(space: Config, prefix: str = "") -> list[str]:
    """The names of a space's values, with a nested one as "optimizer/lr"."""
    names = []
    for key, value in contents(space).items():
        is_nested = is_section(value) and value and "grid_search" not in value
        names += parameters_of(value, join(prefix, key)) if is_nested else [join(prefix, key)]
    return names


def _is_within(inner: str, outer: str) -> bool:
    return f"{inner}/".startswith(f"{outer}/")


def _pattern(name: str, value: object) -> re.Pattern[str]:
    try:
        pattern = re.compile(instance(name, value, str))
    except re.error as error:
        raise UsageError(f"the metric's regex {value!r} is not one: {error}") from None
    if pattern.groups != 1 and not pattern.groupindex:
        raise UsageError(
            f"the metric's regex {value!r} needs one group around the number: 'loss (\\S+)'"
        )
    return pattern
