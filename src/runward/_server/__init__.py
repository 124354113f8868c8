"""The process on a login node that answers one SSH session. It ends with that session."""
