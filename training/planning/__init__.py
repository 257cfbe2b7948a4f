"""Where a run trains, and what it will take in time, memory, disk and dollars."""
