"""How many answers are decoded together by default."""


def default_batch_size(device: object) -> int:
    """A GPU's decode step is bound by reading the weights, so more rows cost little. The scheduler
    admits fewer if the KV cache is full."""
    return 256 if str(device).startswith("cuda") else 64
