"""The public functions and their results: signatures, docstrings and argument checks."""
