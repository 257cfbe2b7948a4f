"""From settings to each stage's identity, and to the run that they mean."""
