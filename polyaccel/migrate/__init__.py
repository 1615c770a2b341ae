"""`polyaccel migrate`: rewrite a code base so that it names no device, and report what is left.

The code is only read, never imported. Python's own parser finds the places, because it is many
times as fast as LibCST, and LibCST lays out the calls, blocks and imports that change. Each change
is an `Edit` of the file's text, so every other byte stays as it was.

`migration.py` takes a file through these steps:

1. `project.py` has noted the few facts about other files that decide what is certain in this one.
2. `rewriter.py` offers each node to `rules/`, and asks `leftovers.py` about those that stay.
3. `imports.py` adds and removes imports.

A rewrite does on CUDA what the original did, and on the CPU too if the original ran there.
"""
