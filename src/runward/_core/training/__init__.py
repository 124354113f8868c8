"""The machine of a training run or trial, with its validation queue and retention."""
