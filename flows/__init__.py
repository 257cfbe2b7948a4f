"""Prefect flows: order, retries, schedules, sweeps and loops of runs."""
