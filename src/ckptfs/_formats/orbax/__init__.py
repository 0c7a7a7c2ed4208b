"""The checkpoints that Orbax wrote."""
