"""Each operation, from users' arguments to its result."""
