"""The pipeline's stages, and the workspace that they run in."""
