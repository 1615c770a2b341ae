"""Finding the checkpoint that a path means, and opening it on every rank."""
