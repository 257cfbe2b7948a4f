"""The training loop: steps, rollouts, validation, saving, recovery, the budget and records."""
