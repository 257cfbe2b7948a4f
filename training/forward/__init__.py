"""From a micro-batch to a loss: packing, attention, the chunked head, and their trial."""
