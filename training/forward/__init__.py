"""Packed batches with no padding, and a head that never holds all logits."""
