"""Checking, copying and spelling the values that users give: arguments, configs and metrics."""
