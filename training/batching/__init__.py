"""From a data set to the micro-batches of a step: examples, their order, and the loader."""
