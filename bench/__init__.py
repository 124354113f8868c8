"""runward's speed, beside baselines and peers. Run it with `make bench`, on a quiet Linux machine.

To add a benchmark, put a module in `suites/`. Its docstring gives the method, and its
`measure(bench)` takes figures with `bench.interleave` and yields rows from `table.compare`.
"""
