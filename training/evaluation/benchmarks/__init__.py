"""Multiple-choice and completion benchmarks: local files, CORE and lm-evaluation-harness."""
