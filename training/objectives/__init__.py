"""What a language model is trained to minimise: one module for each objective."""
