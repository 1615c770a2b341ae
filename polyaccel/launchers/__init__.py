"""Launchers: reading what one told this process, and being one for `polyaccel run`."""
