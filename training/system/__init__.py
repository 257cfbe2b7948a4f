"""The process and its machine: memory, locks and the private names of libraries."""
