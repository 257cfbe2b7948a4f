"""Answers from a model: sampling, generation tests and rejection sampling."""
