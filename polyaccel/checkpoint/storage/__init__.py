"""Files and folders, on a disk or behind a URL."""
