"""Reading and writing the chunks of arrays, for every format. Uses numpy, never jax."""
