"""Pure values: trees, array types, chunk grids, dtypes and limits. No I/O and no jax."""
