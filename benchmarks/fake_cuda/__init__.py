"""The parts of gpu_trace.py."""
