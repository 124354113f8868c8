"""The messages between runward's processes, and how they travel."""
