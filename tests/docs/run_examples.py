"""Runs the Python and `keras-cycle` examples of Markdown pages, on tiny data and budgets.

    KERAS_BACKEND=torch python tests/docs/run_examples.py docs/tuning.md

A page runs from top to bottom, in its own directory, with the files that the manual mentions.
"""

import contextlib
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
from absl import flags
from PIL import Image

import keras_cycle as kc
from keras_cycle import cli
from keras_cycle.cli import dispatch
from keras_cycle.diagnostics.report import page

# A block that follows "a file `NAME.py`:" is that file.
BLOCK = re.compile(r"(?:a file `(\w+\.py)`:\s*)?```(python|bash)\n(.*?)```", re.DOTALL)
TINY_PLAN = {"preset": "tiny", "epochs": 1, "minutes": None, "audit_cases": 8}
REPLACEMENTS = {
    r"\bminutes=[\d.]+": "minutes=0.01",
    r"max_epochs=\d+": "max_epochs=2",
    r"simulate\(\d+": "simulate(40",
}
# These train several models, and have tests of their own.
PARSED_ONLY_COMMANDS = ("demo", "reproduce")


def run_page(text):
    input_variables = write_inputs()
    # A page that simulates no data of its own refers to the reader's.
    namespace = {} if ".simulate(" in text else input_variables
    for file, language, code in BLOCK.findall(text):
        if file:
            Path(file).write_text(code)
        elif language == "python":
            for pattern, replacement in REPLACEMENTS.items():
                code = re.sub(pattern, replacement, code)
            exec(code, namespace)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_command(shlex.split(line, comments=True))


def run_command(words):
    if "keras-cycle" not in words:
        return
    name, *arguments = words[words.index("keras-cycle") + 1 :]
    # A launcher or a variable in front asks for a process of its own.
    if (
        words[0] != "keras-cycle"
        or name in PARSED_ONLY_COMMANDS
        or any("--devices" in word for word in words)
    ):
        values = flags.FlagValues()
        dispatch.import_command(name).define_flags(values)
        dispatch.parse_flags(values, [argument for argument in arguments if argument != "&"])
    else:
        overrides = ["--trials=2"] if name == "tune" else []
        assert cli.main([name, *arguments, *overrides]) == 0, words


def write_inputs():
    """Writes the input files, and returns the same data as variables."""
    operator = kc.operators.Downsample(2)
    problem = kc.data.problems.GaussianField(operator=operator)
    measurements, targets = problem.simulate(40, seed=0)
    draws = problem.posterior(measurements, 4, seed=0)
    np.save("targets.npy", targets)
    np.save("ecg.npy", targets.reshape(40, -1)[:, :16])
    np.savez("draws.npz", draws=draws)
    for name in ("measurements", "new"):
        np.save(name, measurements)
    # A directory of that name stands in for the download.
    for directory, images in {
        "scans": targets,
        "fashion-mnist": targets,
        "coarse": measurements,
    }.items():
        Path(directory).mkdir()
        for number, image in enumerate(np.clip(128 + 30 * images[..., 0], 0, 255).astype("uint8")):
            Image.fromarray(image).save(f"{directory}/{number}.png")
    return {"measurements": measurements, "targets": targets, "draws": draws, "operator": operator}


def shrink_plans():
    validate = kc.runs.TrainingPlan.__post_init__

    def validate_and_shrink(plan):
        validate(plan)
        vars(plan).update(TINY_PLAN)

    kc.runs.TrainingPlan.__post_init__ = validate_and_shrink


if __name__ == "__main__":
    # On tensors this small, torch's threads spend their time waiting for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if os.environ.get("KERAS_BACKEND") == "torch":  # As the program does, to start sooner.
        sys.modules.setdefault("tensorflow", None)
    shrink_plans()
    # Reports' pages and TensorBoard's plots take longer than training, and have their own tests.
    page.render_page = lambda fields: ""
    kc.callbacks.LatentStatistics._log_summaries = lambda self: None
    for path in sys.argv[1:]:
        print(f"Running {path}", file=sys.stderr)
        text = Path(path).read_text()
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            run_page(text)
