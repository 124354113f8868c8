"""The group machine, which an agent drives: collectives, commits, culprits and restarts."""
