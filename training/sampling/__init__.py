"""The sampler: continuous batching over a paged KV cache. Start reading at scheduler.py."""
