"""The stored formats, behind the interface in `base`. Uses numpy, never jax."""
