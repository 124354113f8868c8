"""The controller: takes a run on, performs its machines' instructions, and tells the user."""
