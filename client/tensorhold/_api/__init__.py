"""What users hold: Store, Tensor, watches, the embedded server, and their display."""
