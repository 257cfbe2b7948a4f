"""Checkpoints: atomic, checksummed, and readable on any number of devices."""
