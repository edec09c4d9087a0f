"""The vocabulary that the client and the server share."""
