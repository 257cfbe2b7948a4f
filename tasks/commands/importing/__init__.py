"""`fournee import`: another tool's recipe becomes an experiment."""
