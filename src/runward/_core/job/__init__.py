"""The job machine: one batch job, from its upload until its outputs are back."""
