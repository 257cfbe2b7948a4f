"""One module a stage: settings and input files in, output files out."""
