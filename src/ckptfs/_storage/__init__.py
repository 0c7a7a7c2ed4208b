"""The storage contract, and the core's way of calling it. Standard library only."""
