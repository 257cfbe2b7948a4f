"""The process and its machine: memory, file locks and the private APIs of libraries."""
