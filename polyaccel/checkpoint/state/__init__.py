"""The objects in a user's state, and what a checkpoint keeps of each."""
