"""Serving a run's snapshot to its processes, under the project's own paths.

`sys.path`, `__file__` and the working directory stay the project's, so data and outputs are where
they would be without runward. Only the text of code and configs comes from the snapshot.

Every Python child of a worker imports this package, so it imports only the standard library.
"""
