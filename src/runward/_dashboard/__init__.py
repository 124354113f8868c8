"""The web dashboard and its Prometheus metrics. They need the `dashboard` extra."""
