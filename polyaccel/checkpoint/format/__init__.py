"""polyaccel's own file format, and the interface that readers of any format share."""
