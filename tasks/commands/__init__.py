"""What the commands do that is not a stage."""
