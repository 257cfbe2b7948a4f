"""What would stop a later stage, found before training is paid for."""
