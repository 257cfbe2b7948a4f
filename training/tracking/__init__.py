"""Experiment tracking: metrics, alerts and checkpoints for Trackio and Weights & Biases."""
