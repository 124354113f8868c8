"""Training on a batch scheduler's nodes: in jobs of our own, or in one that the user made."""
