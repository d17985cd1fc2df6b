"""What the Makefile runs. None of it is installed with the package."""
