"""Keras's `fit`, `evaluate` and `predict` on polyaccel. It uses the public API, as scripts do."""
