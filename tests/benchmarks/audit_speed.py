"""Times the audit on memory-mapped files, and reports its peak memory.

    python tests/benchmarks/audit_speed.py 2000 14

Peak memory is the process's resident size, which counts the mapped files' pages too.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import keras_cycle as kc

NUM_DRAWS = 32


def write_input(directory, case_count, side):
    """Writes white noise, measured by noisy pooling, with draws from the prior."""
    rng = np.random.default_rng(0)
    targets = rng.standard_normal((case_count, side, side, 1), np.float32)
    np.save(directory / "targets.npy", targets)
    np.save(directory / "measurements.npy", kc.operators.Downsample(2, noise=1)(targets, rng))
    header = {
        "descr": "<f4",
        "fortran_order": False,
        "shape": (case_count, NUM_DRAWS, side, side, 1),
    }
    with (directory / "draws.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(case_count):
            rng.standard_normal((NUM_DRAWS, side, side), np.float32).tofile(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case_count", type=int)
    parser.add_argument("side", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_input(directory, arguments.case_count, arguments.side)
        names = ("targets", "draws", "measurements")
        arrays = [np.load(directory / f"{name}.npy", mmap_mode="r") for name in names]
        start = time.perf_counter()
        audit = kc.audit
        imported = time.perf_counter()
        report = audit(*arrays)
        audited = time.perf_counter()
        report.save(directory)
        saved = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"imports {imported - start:.1f} s, audit {audited - imported:.1f} s, "
        f"save {saved - audited:.1f} s, peak {peak:.2f} GiB, verdict {report.verdict}"
    )


if __name__ == "__main__":
    main()
