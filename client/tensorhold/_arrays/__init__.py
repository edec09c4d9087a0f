"""Arrays in and out: frameworks, mappings and GPUs."""
