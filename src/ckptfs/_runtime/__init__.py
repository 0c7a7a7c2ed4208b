"""All that needs jax: pytrees, shards, placing arrays on devices, and the other processes.

Importing jax takes longer than all of `ckptfs show`. So `pytrees` and `group` import it only when
they meet a JAX value, and callers import the other modules here just as late.
"""
