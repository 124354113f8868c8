"""runward looks after long computations. Start from `runward.train` or `runward.tune`."""

__version__ = "0.2.0"

_PACKAGES = ("backends", "jobs", "runs", "schedulers", "train", "tune")


def _stored(name: str) -> object:
    """Stored pickles call this function to find runward's code, so it is never renamed or moved."""
    from runward._store.pickle_names import find

    return find(name)


def __getattr__(name: str) -> object:
    """After `import runward`, each public package is imported when it is first used."""
    if name in _PACKAGES:
        import importlib

        return importlib.import_module(f"{__name__}.{name}")
    missing = f"module {__name__!r} has no attribute {name!r}"
    if name in ("init", "shutdown"):
        missing += ': leave the call out, or use RunConfig(backend="ray") to run on a Ray cluster'
    raise AttributeError(missing)
