"""An experiment's models, and what they are asked."""
