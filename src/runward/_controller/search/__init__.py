"""The user's code that runs in the controller: a searcher, a scheduler and a stop rule."""
