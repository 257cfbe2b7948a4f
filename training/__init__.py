"""The training library. It knows nothing of Prefect, DVC or a workspace."""
