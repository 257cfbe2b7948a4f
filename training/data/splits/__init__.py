"""The download: rows are gathered, deduplicated and split three ways."""
