"""Data preparation: from users' files to token stores that training memory-maps."""
