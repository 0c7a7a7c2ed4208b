"""Text, statistics, and adapters for treescope, zarr-python and TensorStore."""
