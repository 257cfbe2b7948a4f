"""Generation tests: prompts, and the checks on their answers."""
