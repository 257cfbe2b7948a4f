"""The insides of `sampling`: two ways to run a model, and one way to choose its tokens."""
