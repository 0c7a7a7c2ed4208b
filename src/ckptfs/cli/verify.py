"""`ckptfs verify`."""

import argparse
import dataclasses

from ckptfs._api.verify import verify
from ckptfs._storage.location import located
from ckptfs.cli.output import Exit, say, say_json


def run(options: argparse.Namespace) -> Exit:
    with located(options.checkpoint) as location:
        report = verify(
            location / (options.item or ""),
            allow_unmarked=options.allow_unmarked,
            memory_budget=options.memory_budget,
            progress=True,
        )
    if options.json:
        say_json({"ok": report.ok, **dataclasses.asdict(report)})
    else:
        # Not `str(report)`, in which a stored newline could pass for a line of the report.
        say("ok" if report.ok else "damaged")
        for problem in report.problems:
            say(f"problem: {problem}")
        for line in report.checked:
            say(f"checked: {line}")
        for line in report.unchecked:
            say(f"not checked: {line}")
    return Exit.OK if report.ok else Exit.FOUND_PROBLEMS
