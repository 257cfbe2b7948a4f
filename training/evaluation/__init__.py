"""Measures of a trained model, and the gates that judge them."""
