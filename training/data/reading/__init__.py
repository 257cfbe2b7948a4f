"""Records from files as people save them, each with its file and line."""
