"""OCDBT, the B-tree in a few files that TensorStore and Orbax keep their zarr keys in."""
