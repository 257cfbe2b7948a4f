"""The only code that touches DVC."""
