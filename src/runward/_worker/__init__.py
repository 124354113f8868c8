"""Inside a worker: from the fork to the user's code, and the session that `report()` uses."""
