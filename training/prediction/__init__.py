"""A trained model applied to the rows of a new file."""
