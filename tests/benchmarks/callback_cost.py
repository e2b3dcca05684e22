"""The share of `fit` that goes to LatentStatistics, its import and its compilation included.

    python tests/benchmarks/callback_cost.py --data fashion-mnist --recipe two-cycle --minutes 1

The callback is timed from inside, since two runs of `fit` differ by more than it costs.
"""

import argparse
import tempfile
import time

import keras

import keras_cycle as kc


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="fashion-mnist, or its folder of IDX files")
    parser.add_argument("--recipe", default=kc.registry.DEFAULT_RECIPE)
    parser.add_argument("--minutes", type=float, default=1.0)
    arguments = parser.parse_args()
    operator = kc.operators.Downsample(2)
    dataset = kc.data.split(kc.data.read_pairs(arguments.data, operator=operator))
    train, validation = dataset.train.take(len(dataset.train)), dataset.validation.take(1000)
    model = kc.build(arguments.recipe, train.measurements, train.targets, operator=operator, seed=0)
    calls = []

    def timed(method):
        def call(*positional, **named):
            started = time.monotonic()
            method(*positional, **named)
            calls.append(time.monotonic() - started)

        return call

    with tempfile.TemporaryDirectory() as logs:
        started = time.monotonic()
        callback = kc.callbacks.LatentStatistics(logs)
        calls.append(time.monotonic() - started)
        for hook in ("on_train_begin", "on_epoch_end", "on_train_end"):
            setattr(callback, hook, timed(getattr(callback, hook)))
        model.fit(
            train.measurements,
            train.targets,
            validation_data=(validation.measurements, validation.targets),
            minutes=arguments.minutes,
            callbacks=[callback],
            verbose=0,
        )
        total = time.monotonic() - started
    print(
        f"{arguments.recipe} on {keras.backend.backend()}, {model.position.epoch} epochs: "
        f"{sum(calls):.2f} s of {total:.1f} s, {sum(calls) / total:.1%}. "
        f"Each call: {' '.join(f'{seconds:.2f}' for seconds in calls)}"
    )


if __name__ == "__main__":
    main()
