"""Names and their values, and what follows their commits."""
