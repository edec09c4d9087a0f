"""What both sides need of the operating system and the CUDA driver."""
