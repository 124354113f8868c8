"""The export: runs as JSON, JSON Lines and CSV. See docs/export.md."""
