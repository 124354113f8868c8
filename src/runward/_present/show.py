"""What `runward show` says: what made each attempt, and how large the run is."""

import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from runward._core.experiment import Part
from runward._core.keys import experiment_without_keys
from runward._model.provenance import Checkout, Environment, GitProblem, Package
from runward._model.records import Role
from runward._model.spec import Function, JobSpec, Script, StartingPoint, tags_of
from runward._os import git
from runward._present.provenance import Node, Provenance
from runward._present.views.base import Fact
from runward._present.views.sweep import lineage_facts
from runward._store.choosing import is_at_its_source
from runward._store.folder import is_url
from runward._store.sizes import Size
from runward._store.snapshot import Snapshot
from runward._values.metrics import flatten, thaw
from runward._values.words import columns, counted, size

UNKNOWN = "unknown"
MAX_LISTED = 8
_NOTABLE = ("torch", "jax", "tensorflow", "numpy", "transformers", "lightning")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_PROBLEMS = {
    GitProblem.NO_REPOSITORY: "the project was in no repository",
    GitProblem.NO_GIT: "git was not installed",
    GitProblem.REFUSED: "git refused to read the repository",
    GitProblem.TOO_SLOW: f"git took over {git.LIMIT_S:g} s",
}


def sections(snapshot: Snapshot, made: Sequence[Provenance], found: Size | None) -> list[str]:
    """The run's own facts, and then a section for each of `made`."""
    lines = _indented(_of_run(snapshot, found))
    for before, each in zip([None, *made], made, strict=False):
        lines += ["", _title(each), *_indented(facts(each, before))]
    return lines


def attempts_of(made: Provenance) -> str:
    first, last = made.attempts[0].number, made.attempts[-1].number
    return f"attempt {first}" if first == last else f"attempts {first}-{last}"


def _title(made: Provenance) -> str:
    if not made.attempts:
        return "no attempt has started"
    return f"{attempts_of(made)}, from {_when(made.attempts[0].started_at)}"


def facts(made: Provenance, before: Provenance | None = None) -> list[Fact]:
    """With `before`, the packages are told by how they differ from that one's."""
    code = [*_of_source(made), *(("", note) for note in _of_edited_main(made))]
    return [*_of_start(made), *_of_git(made.checkout), *code, *_of_nodes(made, before)]


def package_lines(made: Provenance) -> list[str]:
    """As `pip freeze` has them. Where nodes differ, each list is headed by its hosts."""
    groups = [(each, hosts) for each, hosts in _by_environment(made.nodes) if each.python]
    lines = []
    for environment, hosts in groups:
        lines += [f"# on {_listed(hosts)}"] * (len(groups) > 1)
        for name, package in environment.packages.items():
            lines.append(f"{name}=={package.version}  # {_source(package)}".removesuffix("  # "))
    return lines


def why_no_packages(made: Provenance) -> str:
    spec = made.spec
    if isinstance(spec, JobSpec):
        return "a batch job chooses its own"
    if spec and isinstance(task := spec.training.task, Script) and task.form == "program":
        return f"the workers are another program, {task.argv[0]}"
    return "no worker has told of them" if made.invocation else "they were not recorded"


def why_no_diff(made: Provenance) -> str:
    """Empty if the diff is known, though it may have nothing in it."""
    if (checkout := made.checkout) is None:
        return "it was not recorded"
    if checkout.problem:
        return _PROBLEMS[checkout.problem]
    return "" if checkout.commit else "the repository had no commit"


def caveats(made: Provenance, *, of_diff: bool) -> list[str]:
    """How the diff, or the source that is written out, may differ from what ran."""
    notes = _left_out_of_diff(made.checkout) if of_diff and made.checkout else []
    notes += [] if made.source else [text for _, text in _of_source(made)]
    return notes + _of_edited_main(made)


def _of_edited_main(made: Provenance) -> list[str]:
    path = made.invocation and made.invocation.edited_main
    told = f"{path} had been edited since Python read it, so an earlier version of it ran"
    return [told] if path else []


def _left_out_of_diff(checkout: Checkout) -> list[str]:
    limits = f"{size(git.MAX_FILE_BYTES)} each, or {size(git.MAX_DIFF_BYTES)} or {git.MAX_FILES}"
    notes = [f"the diff leaves out files over {limits} files in all"] * checkout.is_cut
    if checkout.withheld:
        notes.append(f"the diff leaves out what may be secret: {_listed(checkout.withheld)}")
    if checkout.filtered:
        unknown = _listed(checkout.filtered)
        notes.append(f"the diff leaves out what has a git filter, and may have changed: {unknown}")
    return notes


def _of_run(snapshot: Snapshot, found: Size | None) -> Iterator[Fact]:
    root = snapshot.tree.root.spec
    yield "path", snapshot.folder.place
    yield "size", _size(found) if found else f"{UNKNOWN}: its host is out of reach"
    if tags := tags_of(root):
        yield "tags", ", ".join(tags)
    if snapshot.run.role is Role.TRIAL:
        yield from lineage_facts(snapshot.tree, snapshot.folder.run)


def _size(found: Size) -> str:
    text = size(found.total)
    parts = {"checkpoints": found.checkpoints, "code": found.code}
    if shares := [f"{size(count)} of {what}" for what, count in parts.items() if count]:
        text += f", with {' and '.join(shares)}"
    if found.url and found.at_url is None:
        return f"{text}; what is at {found.url} is {UNKNOWN}, as that can't be read from here"
    return f"{text}; and {size(found.at_url or 0)} at {found.url}" if found.url else text


def _of_start(made: Provenance) -> Iterator[Fact]:
    spec, invocation = made.spec, made.invocation
    training = spec.training if spec else None
    if made.command:
        is_module = (
            training and isinstance(training.task, Script) and training.task.form == "module"
        )
        yield "command", "python -m " * bool(is_module) + shlex.join(made.command)
    elif training and (name := training.experiment.get(Part.CODE.key("function"))):
        yield "function", name.partition(" ")[0]
    for at, (name, value) in enumerate(flatten(thaw(made.config or {}, str)).items()):
        yield "" if at else "config", f"{name} = {value!r}"
    space = (
        {}
        if made.config or not training
        else experiment_without_keys(training.experiment, digests=False)
    )
    names = [key for key in space if key.startswith(Part.SPACE.key(""))]
    for at, key in enumerate(names):
        yield "" if at else "space", f"{key.partition(':')[2]} = {' '.join(space[key].split())}"
    if invocation and invocation.command:
        yield "started by", shlex.join(invocation.command)
        yield "", f"in {invocation.cwd} on {invocation.host}"
    else:
        yield "started by", UNKNOWN
    if training and (start := training.start_from):
        yield "started from", _started_from(start)
    if spec and spec.awaits:
        yield "after", ", ".join(spec.awaits)
    read = [f"{x.checkpoint} in attempt {x.number}" for x in made.attempts if x.checkpoint]
    if read:
        yield "went on from", _listed(read)


def _started_from(start: StartingPoint) -> str:
    told = start.asked + f" ({start.source})" * (start.source != start.asked)
    if not start.code or is_at_its_source(start):
        return told
    if start.version and not is_url(start.source):
        return f"{told}, which has since been deleted or replaced"
    return f"{told}, as it was then"


def _of_git(checkout: Checkout | None) -> Iterator[Fact]:
    if checkout is None:
        yield "git", f"{UNKNOWN}: it was not recorded"
    elif checkout.problem and not checkout.commit:
        yield "git", f"{UNKNOWN}: " * bool(checkout.root) + _PROBLEMS[checkout.problem]
    else:
        yield from _of_checkout(checkout)


def _of_source(made: Provenance) -> Iterator[Fact]:
    checkout, invocation, spec = made.checkout, made.invocation, made.spec
    as_of = f"at {_when(invocation.at)}" if invocation else "at the start"
    if spec is None or made.source:
        yield "code", f"a snapshot, taken {as_of}" if spec else UNKNOWN
        return
    has_git = checkout is not None and bool(checkout.root)
    later = f". Git was asked {as_of}, and later edits may have run too" * has_git
    if isinstance(spec, JobSpec):
        kept = "only the script is kept" if spec.script else "no file is kept"
        yield "code", f"{kept}: a batch job reads files as they are when it runs{later}"
        return
    yield (
        "code",
        f"no file is kept: with no snapshot, workers read files as they then are{later}",
    )
    if invocation and invocation.resumes and isinstance(spec.training.task, Function):
        yield "", "a function of the main program was pickled before that, when it started the run"


def _of_checkout(checkout: Checkout) -> Iterator[Fact]:
    yield (
        "git",
        (checkout.commit or "no commit yet") + f" on {checkout.branch}" * bool(checkout.branch),
    )
    yield "", checkout.root + f", from {checkout.remote}" * bool(checkout.remote)
    if count := checkout.changed_count:
        yield "uncommitted", _listed(checkout.changed, count)
    elif count == 0:
        yield "uncommitted", UNKNOWN if checkout.filtered else "no change to a tracked file"
    yield from (("", note) for note in _left_out_of_diff(checkout))
    if checkout.problem:
        reason = _PROBLEMS[checkout.problem]
        yield (
            ("", f"there is no diff: {reason}")
            if count
            else ("uncommitted", f"{UNKNOWN}: {reason}")
        )
    if checkout.untracked:
        yield "untracked", _listed(checkout.untracked, checkout.untracked_count)


def _of_nodes(made: Provenance, before: Provenance | None) -> Iterator[Fact]:
    groups = _by_environment(made.nodes)
    earlier = [x for x, _ in _by_environment(before.nodes if before else []) if x.python]
    if not any(each.python for each, _ in groups):
        yield "python", f"{UNKNOWN}, with its packages: {why_no_packages(made)}"
    for environment, hosts in groups:
        where = f", on {_listed(hosts)}" * (len(groups) > 1)
        if environment.python:
            yield "python", f"{environment.python} at {environment.executable}{where}"
            yield "packages", _packages(environment)
            if earlier and (changes := list(_changes(earlier[-1], environment))):
                yield "", f"unlike those above: {_listed(changes)}"
            earlier.append(environment)
        driver = f", GPU driver {environment.gpu_driver}" * bool(environment.gpu_driver)
        yield "system", environment.system + driver + where
        for at, (name, value) in enumerate(environment.variables.items()):
            yield "" if at else "variables", f"{name}={value}"
    by_gpus: dict[str, dict[str, None]] = {}
    for node in made.nodes:
        by_gpus.setdefault(_gpus(node), {})[node.host] = None
    for at, (gpus, alike) in enumerate(by_gpus.items()):
        yield "" if at else "hosts", _listed([*alike]) + gpus
    if not made.nodes:
        yield "hosts", UNKNOWN


def _by_environment(nodes: Sequence[Node]) -> list[tuple[Environment, list[str]]]:
    groups: dict[int, tuple[Environment, list[str]]] = {}
    for node in nodes:
        if node.environment:
            groups.setdefault(id(node.environment), (node.environment, []))[1].append(node.host)
    return list(groups.values())


def _packages(environment: Environment) -> str:
    packages = environment.packages
    notable = [f"{name} {packages[name].version}" for name in _NOTABLE if name in packages]
    return f"{len(packages):,}, with {', '.join([*notable, f'runward {environment.runward}'])}"


def _changes(old: Environment, new: Environment) -> Iterator[str]:
    def spelled(package: Package | None) -> str:
        return f"{package.version} {_source(package)}".strip() if package else "none"

    for name in sorted(old.packages | new.packages):
        if (was := old.packages.get(name)) != (now := new.packages.get(name)):
            yield f"{name} {spelled(was)} -> {spelled(now)}"


def _source(package: Package) -> str:
    return f"commit {package.commit}" if package.commit else "editable" * package.is_editable


def _gpus(node: Node) -> str:
    models = ", ".join(f"{count} x {model}" for model, count in Counter(node.models).items())
    if node.gpus:
        return f", with {counted(len(node.gpus), 'GPU')}: {', '.join(node.gpus)}" + (
            f" ({', '.join(dict.fromkeys(node.models))})" * bool(models)
        )
    return f", free to use {models}" * bool(models)


def _listed(names: Sequence[str], count: int = 0) -> str:
    more = max(count, len(names)) - min(len(names), MAX_LISTED)
    return ", ".join(names[:MAX_LISTED]) + f" and {more:,} more" * bool(more)


def _when(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def _indented(found: Iterator[Fact] | list[Fact]) -> list[str]:
    """A file's name or an argument may hold what would steer a terminal."""
    rows = [
        (name.ljust(12), _CONTROL.sub(lambda x: ascii(x[0])[1:-1], text)) for name, text in found
    ]
    return [f"  {line}" for line in columns(rows)]
