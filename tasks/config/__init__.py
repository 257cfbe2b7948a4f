"""params.yaml and launched.yaml: reading them, checking them, and their schema."""
