"""Loading: find a checkpoint, match it to a template, verify it, and fill the template."""
