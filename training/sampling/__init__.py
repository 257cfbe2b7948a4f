"""The sampler and its cache."""
