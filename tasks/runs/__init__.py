"""An experiment's run, as stages and commands open it: its trainer, models and results."""
