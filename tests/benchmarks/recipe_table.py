"""Gives every recipe the same training time on Fashion-MNIST, and tabulates its audit.

    taskset -c 0 python tests/benchmarks/recipe_table.py --data fashion-mnist --out table

Time is the process's own processor time, so other work on the machine does not shorten it. Each
recipe's result is kept under --out, and running the command again adds those that are missing.
"""

import argparse
import json
import time
from pathlib import Path
from unittest import mock

import keras_cycle as kc
from keras_cycle.runs.tables import format_markdown_table

OPERATOR = kc.operators.Downsample(2)
TEST_CASES = 1000
WARM_UP_STEPS = 8


def scale_pairs(cases):
    """Returns the pairs with pixels from -1 to 1, as in the paper."""
    return cases.measurements[:] / 127.5 - 1, cases.targets[:] / 127.5 - 1


def benchmark_recipe(recipe, dataset, seconds, directory):
    train, test = scale_pairs(dataset.train), scale_pairs(dataset.test.take(TEST_CASES))
    model = kc.build(recipe, *train, operator=OPERATOR, seed=0)
    # Compiles every update. This is not a full epoch, so instance noise must not count it as one.
    model.fit(*train, epochs=1, steps_per_epoch=WARM_UP_STEPS, verbose=0)
    model.position.epoch = 0
    with mock.patch("keras_cycle.models.training.stopping.monotonic", time.process_time):
        model.fit(*train, minutes=seconds / 60, verbose=0)
    measurements, targets = test
    latent_functions = (
        {"encode": model.encode, "generate": model.generate} if model.has_encoder else {}
    )
    draws = model.sample(measurements, num_draws=32, seed=0)
    report = kc.audit(
        targets, draws, measurements, operator=OPERATOR, title=recipe, **latent_functions
    )
    model.save(directory / f"{recipe}.keras")
    result = report.to_dict() | {"cases_seen": model.position.step * model.batch_size}
    (directory / f"{recipe}.json").write_text(json.dumps(result, indent=2))
    print(f"{recipe}: {report}", flush=True)


def format_results(directory):
    results = [json.loads(path.read_text()) for path in directory.glob("*.json")]
    rows = [
        [
            "Recipe",
            "Verdict",
            "CRPS",
            "Energy",
            "Spread/skill",
            "Rank gap",
            "Latent L1",
            "Cases seen",
        ]
    ]
    for result in sorted(results, key=lambda result: result["scores"]["crps"]["value"]):
        digits = {"crps": 4, "energy": 3, "spread_skill": 2, "rank_gap": 2}
        scores = [f"{result['scores'][name]['value']:.{n}f}" for name, n in digits.items()]
        latent = result["latent"]
        cycle = f"{latent['scores']['latent_cycle_error']['value']:.2f}" if latent else ""
        seen = f"{round(result['cases_seen'], -3):,}"
        rows.append([f"`{result['title']}`", result["verdict"], *scores, cycle, seen])
    return format_markdown_table(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", required=True, help="fashion-mnist, or its directory of IDX files"
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("recipes", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    dataset = kc.data.split(kc.data.read_pairs(arguments.data, operator=OPERATOR))
    for recipe in arguments.recipes or kc.registry.recipes():
        if not (arguments.out / f"{recipe}.json").exists():
            benchmark_recipe(recipe, dataset, arguments.seconds, arguments.out)
    print(format_results(arguments.out))


if __name__ == "__main__":
    main()
