"""Typed settings, one module a subject."""
