"""Models: loaded, made from nothing, adapted, measured and exported."""
