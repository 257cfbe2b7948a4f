"""Starting a stage on several devices, several machines or Slurm."""
