pytest_plugins = ["clusters.fixtures"]
