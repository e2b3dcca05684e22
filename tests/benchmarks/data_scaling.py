"""Time per epoch and peak memory of the train job as the data grows tenfold.

    python tests/benchmarks/data_scaling.py [npy] [tiff]

The model is one linear layer, so that the figures are those of the data's path.
"""

import contextlib
import io
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile

RECIPE = """
import keras
import keras_cycle as kc

class Linear(kc.Recipe):
    name = "linear"
    any_size = True

    def build(self, task):
        frame = task.null_space_frame()
        networks = {"generator": keras.layers.Dense(task.shapes(frame)[1][-1])}
        values = {"generated": kc.Apply("generator", "measurement")}
        terms = {"error": kc.Term(keras.losses.MeanSquaredError(), "generated", "target")}
        updates = {"generator": kc.Update(["generator"], ["error"])}
        model = kc.CycleModel(table=kc.Table(networks, values, terms, updates), frame=frame)
        model.compile()
        return model
"""


def write_data(kind, directory, scale):
    rng = np.random.default_rng(0)
    if kind == "npy":
        shape = (30_000 * scale, 32, 32)
        targets = np.lib.format.open_memmap(directory / "data.npy", "w+", "float32", shape)
        for start in range(0, len(targets), 5000):
            targets[start : start + 5000] = rng.random((5000, 32, 32), "float32")
        return
    for index in range(20 * scale):
        image = rng.integers(0, 65536, (501, 750 + index % 7), "uint16")
        tifffile.imwrite(directory / f"{index}.tif", image)


def measure_training(kind, directory):
    import keras

    from keras_cycle import data, operators, runs

    size = sum(file.stat().st_size for file in directory.iterdir())
    (recipe := directory / "linear.py").write_text(RECIPE)
    source = directory / "data.npy" if kind == "npy" else directory
    pairs = data.read_pairs(source, operator=operators.Downsample(2), scratch=directory)
    plan = runs.TrainingPlan(str(recipe), epochs=2, audit_cases=0, checkpoint_seconds=1e9)
    end_times = []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: end_times.append(time.monotonic())
    )
    with contextlib.redirect_stdout(io.StringIO()):
        runs.train(pairs, directory / "run", plan, [timer])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{kind:<8}{size / 2**20:>10.0f}{end_times[1] - end_times[0]:>18.2f}{peak / 2**10:>12.0f}"
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", kind, directory, scale]:
            write_data(kind, Path(directory), int(scale))
        case ["measure", kind, directory, _]:
            measure_training(kind, Path(directory))
        case kinds:
            print(
                f"{'source':<8}{'data MiB':>10}{'second epoch s':>18}{'peak MiB':>12}", flush=True
            )
            for kind in kinds or ("npy", "tiff"):
                for scale in ("1", "10"):
                    # A process for each step, so that each has a peak memory of its own.
                    with tempfile.TemporaryDirectory() as directory:
                        for step in ("write", "measure"):
                            subprocess.check_call(
                                [sys.executable, __file__, step, kind, directory, scale]
                            )
