"""Reading what format 1 stored. No other package knows an old format."""
