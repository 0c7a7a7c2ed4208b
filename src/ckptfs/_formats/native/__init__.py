"""The format that ckptfs writes: a record, data files, and views for Orbax."""
