"""Tells the user's callbacks what happens, from the run's files and apart from the controller."""
