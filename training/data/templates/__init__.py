"""Chat templates: choosing one, learning its ways, and finding the answers in what it writes."""
