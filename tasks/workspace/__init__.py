"""A workspace: its paths, the table of stages, and what makes each stage stale."""
