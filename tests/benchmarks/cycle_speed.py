"""Times the `paper` preset's patience cycle beside the plain baseline, and prints the ratios.

    python tests/benchmarks/cycle_speed.py
    python tests/benchmarks/cycle_speed.py --backends jax --precisions float32 --batch_size 200

A cycle updates the generator, the encoder, and then the critic six times, each time followed by
its loss on five validation batches. Instance noise is off. Each set-up has a process of its own,
and uses a GPU if its backend finds one.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

BACKENDS = ["tensorflow", "jax", "torch"]
PRECISIONS = ["float32", "mixed_bfloat16", "mixed_float16"]
# As the command line sets it. TensorFlow does so by itself only on the newest processors.
ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}


def time_cycles(arguments):
    """Runs in the set-up's own process."""
    import numpy as np

    import keras_cycle as kc

    size, updates = arguments.batch_size, arguments.critic_updates
    targets = np.random.default_rng(0).uniform(-1, 1, (size * (updates + 2), 14, 14, 1))
    operator = kc.operators.Downsample(2)
    pairs = operator(targets), targets
    # The cap is one too high, because the last update of a capped turn skips its validation.
    schedule = {"critic_patience": updates + 1, "critic_max_steps": updates + 1}
    model = kc.build(
        "two-cycle",
        *pairs,
        operator=operator,
        preset="paper",
        precision=arguments.precisions[0],
        noise_epochs=0,
        batch_size=size,
        seed=0,
        **schedule,
    )
    validation = [np.resize(part, (5 * size, *part.shape[1:])) for part in pairs]
    seconds = []
    for _ in range(arguments.cycles):
        start = time.perf_counter()
        model.fit(*pairs, validation_data=validation, validation_freq=2, verbose=0)
        seconds.append(time.perf_counter() - start)
        assert model.position.phase_steps == updates
        model.position.end_phase()
    figures = {
        "first_cycle_s": seconds[0],
        "patience_cycle_s": np.median(seconds[1:]) if seconds[1:] else np.nan,
        "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    print(json.dumps(figures))


def figures_of(command, timeout, **environment):
    """The last line that the command prints, or else why there is none."""
    try:
        done = subprocess.run(
            [sys.executable, *map(str, command)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return f"not done after {timeout:g} s"
    if done.returncode:
        return f"failed: {done.stderr.strip().rpartition(chr(10))[2]}"
    return json.loads(done.stdout.splitlines()[-1])


def print_row(name, figures, baseline):
    if isinstance(figures, str):
        return print(f"| {name} | {figures} | | | | |", flush=True)
    cells = []
    for key in ("patience_cycle_s", "first_cycle_s"):
        ratio = f"{baseline[key] / figures[key]:.2f}" if isinstance(baseline, dict) else ""
        cells += [f"{figures[key]:.1f} s", ratio]
    print(f"| {name} | {' | '.join(cells)} | {figures['peak_gib']:.1f} GiB |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--critic_updates", type=int, default=6, help="the baseline's are 6")
    parser.add_argument("--cycles", type=int, default=2, help="the first one compiles")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each set-up")
    parser.add_argument("--no_baseline", action="store_true")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        return time_cycles(arguments)

    print("| Set-up | Cycle | Times faster | First cycle | Times faster | Host memory |")
    print("| --- " * 6 + "|")
    script, baseline = (
        [Path(__file__).with_name("baseline_two_cycle.py"), arguments.batch_size],
        None,
    )
    if not arguments.no_baseline:
        baseline = figures_of(script, arguments.timeout)
        print_row("baseline", baseline, baseline)
        print_row("baseline, oneDNN on", figures_of(script, arguments.timeout, **ONEDNN), baseline)
    for precision in arguments.precisions:
        for backend in arguments.backends:
            command = [__file__, *sys.argv[1:], "--here", "--precisions", precision]
            figures = figures_of(command, arguments.timeout, KERAS_BACKEND=backend, **ONEDNN)
            print_row(f"{backend}, {precision}", figures, baseline)


if __name__ == "__main__":
    main()
