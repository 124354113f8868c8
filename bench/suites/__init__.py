"""The benchmarks, one to a module."""
