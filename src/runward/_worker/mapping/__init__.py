"""A worker of a map. It runs the tasks in a child, the executor, and so outlives any of them."""
