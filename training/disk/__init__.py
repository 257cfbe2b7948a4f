"""Atomic file writes, digests and versioned records."""
