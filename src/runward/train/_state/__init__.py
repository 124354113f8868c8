"""`State`, which saves, restores and rescues a training loop. Only `api` is free of torch."""
