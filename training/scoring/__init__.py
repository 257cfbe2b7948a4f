"""Scores of single answers: the metrics of evaluation, and the rewards of training."""
