"""What runs on a node: the agent, its fork servers, and the workers that they fork.

    controller ── agent ── fork server ── workers and validations ── their own children

Each of the last three is a subreaper on Linux, so no descendant can slip away, and each ends
everything below it when it sees the socket to the one above close. The agent and the fork server
continue each other if one is suspended, and whatever started the agent does the same for it.

With several nodes, the first one's agent leads. It alone talks to the controller and runs the
group machines, and the others follow it over TCP. In a batch job it talks through files.

A ticket is the number by which messages name one group or validation.
"""
