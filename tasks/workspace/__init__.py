"""A workspace: its layout, its stages, and the identities and results of its experiments."""
