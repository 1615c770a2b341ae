"""The job's process group: joining it, watching it, and leaving it."""
