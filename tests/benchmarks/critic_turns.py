"""Counts the critic's updates in the first cycles of the paper's model, with no cap on them.

python tests/benchmarks/critic_turns.py --preset paper --batch_size 16 --cycles 3

The data is Fashion-MNIST, 7x7 to 14x14. The patience is the paper's: 5, on 5 validation batches.
"""

import argparse

from quality import problem  # First, because it sets TensorFlow's options.

# isort: split
import keras

import keras_cycle as kc


class Count(keras.callbacks.Callback):
    def __init__(self, cycles):
        super().__init__()
        self.cycles, self.began = cycles, 0

    def on_train_batch_end(self, batch, logs=None):
        position = self.model.position
        if position.turn % 3 == 0 and position.phase_steps == 0:
            updates = position.step - self.began - 2
            print(f"Cycle {position.turn // 3}: {updates} critic updates", flush=True)
            self.began = position.step
            self.model.stop_training = position.turn // 3 == self.cycles


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--cycles", type=int, default=3)
    parser.add_argument("--noise_epochs", type=float, default=0)
    settings = vars(parser.parse_args())
    count = Count(settings.pop("cycles"))
    train, _, operator = problem("2x")
    uncapped = {"critic_patience": 5, "critic_max_steps": 10**6}
    model = kc.build("two-cycle", *train, operator=operator, seed=0, **uncapped, **settings)
    model.fit(*train, validation_split=0.1, validation_freq=2, callbacks=[count], verbose=0)


if __name__ == "__main__":
    main()
