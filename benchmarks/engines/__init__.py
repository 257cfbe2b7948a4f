"""Fine-tunes of SmolLM2-135M, each put to its generation tests in every engine."""
