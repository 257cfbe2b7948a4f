"""Clients for S3 and the Hub, with timeouts, retries and no telemetry."""
