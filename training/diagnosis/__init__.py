"""What finished runs teach: their faults, their differences and their trends."""
