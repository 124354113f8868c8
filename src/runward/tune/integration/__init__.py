"""Ways into a sweep from other parts of runward."""
