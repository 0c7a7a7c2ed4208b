"""`ckptfs gc`."""

import argparse

from ckptfs._api.remove import cleanup
from ckptfs.cli.output import Exit
from ckptfs.cli.rm import report_removed


def run(options: argparse.Namespace) -> Exit:
    removed = cleanup(options.root, older_than=options.older_than, dry_run=options.dry_run)
    return report_removed(removed, options)
