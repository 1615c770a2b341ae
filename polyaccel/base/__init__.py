"""What every other layer uses: arguments, dtypes, and facts about the host."""
