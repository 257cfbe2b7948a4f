"""Loading, building, adapting, measuring and exporting models."""
