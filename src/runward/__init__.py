"""runward looks after long computations. Start from `runward.train` or `runward.tune`."""

__version__ = "0.2.0"

__all__ = ["init", "is_initialized", "shutdown"]

_PACKAGES = ("backends", "jobs", "runs", "schedulers", "train", "tune")


def _stored(name: str) -> object:
    """Stored pickles call this function to find runward's code, so it is never renamed or moved."""
    from runward._store.pickle_names import find

    return find(name)


def __getattr__(name: str) -> object:
    """After `import runward`, each public name is imported when it is first used."""
    import importlib

    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.backends._default"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
