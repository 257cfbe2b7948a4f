"""Whether training is right on this machine, and how fast. It needs no network and no data."""
