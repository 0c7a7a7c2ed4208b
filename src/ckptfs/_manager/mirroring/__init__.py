"""A run's mirror: a second run, to which steps are copied while training goes on.

A manager sees it through two seams. `MirrorRelay` hears of saves and deletions, and never touches
the mirror's storage. `MirroredTiers` finds steps in both runs. Behind the relay, a `Courier` runs
the work on a thread: on the leader that is the `Copier`, which decides what to do, and on the
others it is following the orders that the `Crew` hands out. The `Shelf` is the mirror's own run,
with what all of them remember of it.
"""
