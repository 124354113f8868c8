"""Allocations: when to ask for one, what to place in it, and when to give it back."""
