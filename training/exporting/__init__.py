"""Files for other engines to serve, and their tests in those engines."""
