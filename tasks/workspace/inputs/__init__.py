"""The local files and code that settings name, by their content."""
