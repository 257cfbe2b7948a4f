"""What a terminal shows: progress, quantities and untrusted text."""
