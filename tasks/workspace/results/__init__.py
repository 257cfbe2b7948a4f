"""Finished results: the store, the outputs that link to it, and the copies in DVC and S3."""
