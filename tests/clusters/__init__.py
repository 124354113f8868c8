"""Real Slurm, Grid Engine and sshd for tests, each in a sandbox that has only loopback.

The pytest fixtures are in `clusters.fixtures`. The other modules work without pytest.
"""
