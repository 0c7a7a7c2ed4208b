"""What a manager knows of damage in a run, and what follows from that for incremental saves."""


class Damage:
    """Steps share the files that they clone, so damage in one makes every earlier save suspect."""

    def __init__(self) -> None:
        self.steps: set[int] = set()
        """Those that were passed over. They block no save, and are replaced when reached."""
        self.sightings = 0
        self._clean: tuple[int, int] | None = None
        """The last step saved, and the sightings that there had been when its save began."""

    def note(self, passed_over: int | None = None) -> None:
        self.sightings += 1
        if passed_over is not None:
            self.steps.add(passed_over)

    def note_save(self, step: int, sightings: int) -> None:
        self.steps.discard(step)
        self._clean = step, sightings

    def is_suspect(self, base: int | None) -> bool:
        return self.sightings > 0 and self._clean != (base, self.sightings)
