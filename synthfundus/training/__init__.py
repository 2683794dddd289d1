"""The training loop: optimizers, learning rate schedule, EMA, checkpoints and time budget."""
