"""Tokens, and what the caller of each may do."""
