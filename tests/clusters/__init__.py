"""Real Slurm, Grid Engine, Ray, S3 and sshd for tests, in a sandbox that has only loopback.

The pytest fixtures are in `clusters.fixtures`. The other modules work without pytest.
"""
