"""Loading: match a checkpoint to a template, verify it, and fill the template."""
