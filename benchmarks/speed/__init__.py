"""The parts of train_speed.py."""
