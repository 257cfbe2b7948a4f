"""Readers of every supported file format, and the listing of a source's files."""
