"""Plain data: specs, states, records, faults and exit codes. It imports nothing else of ours."""
