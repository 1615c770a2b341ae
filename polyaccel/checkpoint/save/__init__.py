"""Saving: the ranks agree, each writes its data file, and rank 0 commits."""
