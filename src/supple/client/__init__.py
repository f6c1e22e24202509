"""The Python API that every front end uses."""
