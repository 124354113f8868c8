"""Training on Ray. Only Ray Core is used, and only to get nodes and to carry messages."""
