"""Prints what the files in a run's folder depend on, a line for each thing.

That is each stored record's fields, with the defaults that are left out on disk, and the names by
which pickles and queued job scripts refer to our code. No line may be taken out of `stored.txt`
unless a migration, or an alias under the old name, takes its place.
"""

import enum
import inspect

import msgspec.inspect as types

import runward
from runward._agent import main, strays
from runward._backends.batch.settings import BatchSettings
from runward._model.checkpoints import Manifest
from runward._model.records import Entry
from runward._protocol.controller import FromAgent, ToAgent
from runward._protocol.mailbox import AllocationConfig
from runward._store.journal.segments import Header
from runward._store.pickle_names import TAGS, find, name_of, stored_fields, tag_of
from runward.train import TensorBoardCallback
from runward.tune.schedulers import ASHAScheduler, MedianStoppingRule
from runward.tune.search import BasicVariantGenerator, ConcurrencyLimiter
from runward.tune.search.optuna import OptunaSearch


def spell(info, lines):
    """The type in short. Each struct and enum in it adds its own lines."""
    match info:
        case types.StructType(cls=cls) if cls.__name__ not in lines:
            lines[cls.__name__] = own = [f"{cls.__name__} has the tag {info.tag}"] * bool(info.tag)
            for field in info.fields:
                default = "" if field.required else f" = {default_of(field)}"
                own.append(
                    f"{cls.__name__}.{field.encode_name}: {spell(field.type, lines)}{default}"
                )
        case types.EnumType(cls=cls):
            lines[cls.__name__] = [f"{cls.__name__} can be {member.value}" for member in cls]
        case types.UnionType():
            return " | ".join(sorted(spell(option, lines) for option in info.types))
        case types.ListType() | types.VarTupleType():
            return f"[{spell(info.item_type, lines)}]"
        case types.DictType():
            return f"{{{spell(info.key_type, lines)}: {spell(info.value_type, lines)}}}"
        case types.LiteralType():
            return " | ".join(map(repr, info.values))
    return info.cls.__name__ if hasattr(info, "cls") else type(info).__name__[:-4].lower()


def default_of(field):
    value = field.default_factory() if callable(field.default_factory) else field.default
    return repr(value.value if isinstance(value, enum.Enum) else value)


def records():
    lines = {}
    for info in types.multi_type_info(
        [Header, Entry, Manifest, AllocationConfig, BatchSettings, ToAgent, FromAgent]
    ):
        spell(info, lines)
    return [line for _, own in sorted(lines.items()) for line in own]


def names():
    """Public names are in `surface.txt`. Here are the tags, and what is stored under each name."""
    lines = [f"{x.__module__}.{x.__qualname__}" for x in (main.main, strays.main, runward._stored)]
    for tag in sorted(TAGS):
        found = find(tag)
        assert tag_of(found) == tag
        if inspect.isfunction(found):
            fields = inspect.signature(found).parameters
        else:
            fields = stored_fields(found) or ()
        lines += [f"pickles have the tag {tag}", *(f"{tag} stores {field}" for field in fields)]
    searcher = BasicVariantGenerator()
    searchers = (searcher, ConcurrencyLimiter(searcher, 1), OptunaSearch())
    for value in (*searchers, ASHAScheduler(), MedianStoppingRule(), TensorBoardCallback()):
        lines += [f"{name_of(type(value))} stores {key}" for key in sorted(value.__getstate__())]
    return lines


if __name__ == "__main__":
    print(*records(), *names(), sep="\n")
