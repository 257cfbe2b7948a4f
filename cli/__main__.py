"""`python -m fournee.cli`, for where the `fournee` command is not on the PATH."""

from .app import main

main()
