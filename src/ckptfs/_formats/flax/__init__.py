"""The one-file checkpoints of `flax.serialization` and `flax.training.checkpoints`."""
