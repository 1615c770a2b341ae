"""Checks a checkpoint against a template, and plans the load without changing anything."""
