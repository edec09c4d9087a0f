"""The tensorhold server."""
