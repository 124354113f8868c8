"""A run's `code` folder: pickles, and the snapshot of the project's source."""
