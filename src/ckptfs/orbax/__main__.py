"""`python -m ckptfs.orbax script.py ARGS`, or `-m module ARGS`: runs it under `install()`."""

import os
import runpy
import sys

from ckptfs.orbax import install

_USAGE = "usage: python -m ckptfs.orbax (SCRIPT | -m MODULE) [ARGS ...]"


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    is_module = arguments[:1] == ["-m"]
    if not (program := arguments[is_module:]):
        sys.exit(_USAGE)
    if not (is_module or os.path.exists(program[0])):
        sys.exit(f"{program[0]}: no such script\n{_USAGE}")
    install()
    sys.argv = program
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        # As Python does: the script's folder takes the place of the working directory.
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(program[0]))]
        runpy.run_path(program[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
