"""Runs that supervise child runs, as a sweep does its trials."""
