"""The strategy table, and finding a value's framework in it."""

# polyaccel.plugin re-exports the table's `register_*`, so it must start to load before the table.
import polyaccel.plugin  # noqa: F401
