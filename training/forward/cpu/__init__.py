"""What only speeds up a CPU."""
