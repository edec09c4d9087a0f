"""Tokens, and what the caller of each may do. The certificate by which the server proves itself."""
