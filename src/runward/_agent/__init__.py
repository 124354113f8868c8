"""What runs on a node: the agent, its fork servers, and the workers that they fork.

    controller ── agent ── fork server ── workers and validations ── their own children

Each of the last three is a subreaper on Linux, so no descendant can slip away, and each ends
everything below it when it sees the socket to the one above close.
"""
