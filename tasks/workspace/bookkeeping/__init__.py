"""What is recorded about a run: its last attempt, its cost and its mark."""
