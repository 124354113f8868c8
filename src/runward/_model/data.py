"""The base class of everything that is stored or sent."""

import msgspec


class Data(msgspec.Struct, frozen=True, omit_defaults=True):
    """An immutable value. Defaults are left out on disk, so changing one changes the format.

    A member of a union names its `tag`, which is stored in place of the class's name.
    """
