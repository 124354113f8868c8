"""Where workers run: a module for each backend, behind `base.Backend` and `registry`."""
