"""From a record to a row: which column holds what."""
