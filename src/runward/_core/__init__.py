"""Every decision, and no I/O or clock: events come in, records and instructions go out."""
