"""The only code that knows what earlier releases stored in a workspace or a bucket."""
