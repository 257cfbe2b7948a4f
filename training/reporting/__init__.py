"""Self-contained HTML pages about runs. Nothing here imports torch."""
