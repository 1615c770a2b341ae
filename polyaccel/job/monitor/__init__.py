"""The ranks' own connections, beside the engine's: the roll call, and the watchdog."""
