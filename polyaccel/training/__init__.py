"""The parts of a training loop: data, models over ranks, and mixed precision."""
