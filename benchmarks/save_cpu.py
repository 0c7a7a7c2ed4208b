"""`python -m benchmarks.save_cpu`: the CPU time that a large save takes from training."""

import argparse
import os
import pathlib
import shutil
import tempfile

import ckptfs
from benchmarks import workloads
from benchmarks.contenders import orbax
from benchmarks.measuring import MIB, back_free_memory, measure, summarize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the tree's size")
    parser.add_argument("--runs", type=int, default=5, help="the runs behind each median")
    parser.add_argument(
        "--folder", type=pathlib.Path, default=pathlib.Path("build/bench"), help="on the disk"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    tree = workloads.large(options.mib * MIB)
    saves = {
        "ckptfs": ckptfs.save,
        "ckptfs, direct_io=false": lambda p, t: ckptfs.save(f"{p.as_uri()}?direct_io=false", t),
        "Orbax": orbax().save,
        "Orbax uncompressed": orbax(use_compression=False).save,
    }
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in saves}
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as scratch:
        path = pathlib.Path(scratch) / "saved"
        for save in saves.values():  # Imports and first calls are not measured.
            save(path, workloads.small(1))
            shutil.rmtree(path)
        for run in range(options.runs):
            for name, save in saves.items():
                os.sync()
                back_free_memory(2 * options.mib * MIB)
                samples[name].append(measure(lambda save=save: save(path, tree))[1])
                if not run and name.startswith("ckptfs"):
                    workloads.check_same(ckptfs.load(path), tree)
                shutil.rmtree(path)

    medians = {name: summarize(each) for name, each in samples.items()}
    ours = medians["ckptfs"]
    print(f"{'':26}{'CPU s':>8}{'wall s':>8}   ckptfs's CPU and wall time over this one's")
    for name, median in medians.items():
        cpu, wall = median["cpu_seconds"], median["seconds"]
        print(
            f"{name:26}{cpu:8.2f}{wall:8.2f}"
            f"{ours['cpu_seconds'] / cpu:8.2f}{ours['seconds'] / wall:8.2f}"
        )


if __name__ == "__main__":
    main()
