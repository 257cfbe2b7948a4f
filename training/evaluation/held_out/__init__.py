"""Task metrics on the held-out rows: the examples, their baselines and their scorers."""
