"""Files that a kill cannot leave half written, their digests and their versioned records."""
