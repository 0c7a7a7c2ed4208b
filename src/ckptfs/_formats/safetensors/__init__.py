"""The safetensors format: one file, a set of shards with an index, or a model folder."""
