"""A run's journal: reading its segments, and the lease that allows writing."""
