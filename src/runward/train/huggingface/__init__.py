"""Training with Hugging Face's libraries. Accelerate needs no helpers."""
