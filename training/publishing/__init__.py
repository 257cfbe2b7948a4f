"""Publishing to the Hugging Face Hub. Nothing here imports torch."""
