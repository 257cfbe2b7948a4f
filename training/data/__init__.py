"""From files as people have them to token stores that training memory-maps."""
