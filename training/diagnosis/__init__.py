"""Analysis of finished runs: the doctor, the verdict, comparisons and sweep results."""
