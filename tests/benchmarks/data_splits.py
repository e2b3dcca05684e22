"""Leakage between the splits of an array of cases, with and without the dependence check.

    python tests/benchmarks/data_splits.py SOURCE [AXES]

For each test case it finds the training case with the highest correlation, once the mean case is
subtracted, and the nearest one in the source's order. It also times a batch of training patches.
"""

import sys
import time

import numpy as np

from keras_cycle import data, operators


def report_leakage(cases, axes, detect_dependence):
    # The measurements are the case indices, which shows where each case went.
    pairs = data.pair(cases, np.arange(len(cases)), axes=axes)
    dataset = data.split(pairs, policy=data.SplitPolicy(detect_dependence=detect_dependence))
    train, test = (s.measurements[:].ravel().astype(int) for s in (dataset.train, dataset.test))
    anomalies = (cases - cases.mean(axis=0)).reshape(len(cases), -1)
    anomalies /= np.linalg.norm(anomalies, axis=1, keepdims=True)
    correlation = np.median((anomalies[test] @ anomalies[train].T).max(axis=1))
    print(
        f"{detect_dependence=!s:<6}{len(train):>6} training cases; the nearest to a test case is "
        f"{abs(np.subtract.outer(test, train)).min()} away; median correlation {correlation:.2f}"
    )


def report_batch_time(pairs):
    train, rng = data.split(pairs).train, np.random.default_rng(0)
    start_time = time.process_time()
    for _ in range(100):
        indices = np.sort(rng.choice(len(train), 64))
        train.measurements[indices], train.targets[indices]
    print(f"64 of {len(train):,} training cases: {10 * (time.process_time() - start_time):.1f} ms")


if __name__ == "__main__":
    axes = sys.argv[2] if len(sys.argv) > 2 else None
    pairs = data.read_pairs(sys.argv[1], operator=operators.Downsample(2), axes=axes)
    for detect_dependence in (False, True):
        report_leakage(pairs.targets.array[:].astype("float32"), pairs.axes, detect_dependence)
    report_batch_time(pairs)
