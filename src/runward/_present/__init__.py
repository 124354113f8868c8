"""What a user reads about a run, made from data. No code parses it."""
