"""Tiny models of every family, for model_families.py."""
