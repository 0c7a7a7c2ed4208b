"""How a folder of bytes becomes a checkpoint, and stops being one. See docs/guarantees.md."""
