"""The base classes of everything that is stored or sent."""

import msgspec


class Data(msgspec.Struct, frozen=True, omit_defaults=True):
    """An immutable value. Defaults are left out on disk, so changing one changes the format."""


class Tagged(Data, frozen=True, tag=True):
    """A member of a union, told from the others by its class name in a `type` field."""
