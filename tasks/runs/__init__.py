"""An experiment's training run: its folder, its budget and its copies elsewhere."""
