"""A language model as a classifier: label scores, calibration, a baseline and suspect labels."""
