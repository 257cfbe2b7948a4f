"""Images: their bytes by content, their place in text and among token ids, and their processor."""
