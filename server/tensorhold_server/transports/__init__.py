"""The two ways in: gRPC for everyone, and a local socket that also lends memory."""
