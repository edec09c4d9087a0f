"""The server as a process: its logs, timers, heap and shutdown."""
