"""One module a pipeline stage: settings and input files in, output files out."""
