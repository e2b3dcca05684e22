"""From 16-bit TIFFs of real photographs to error bars, by the command line alone.

    pip install scikit-image
    python tests/benchmarks/data_photographs.py OUT [TRAIN FLAGS]

Trains for a minute on photographs that scikit-image ships, then samples a 1,001 x 750 measurement
of photographs that were held out. None of them has 2,002 x 1,500 pixels, so that target is a
mosaic of them at their own scale. Look at OUT/sampled/mosaic_preview.png for seams.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from skimage import color, data, util

TRAINING = ["astronaut", "brick", "chelsea", "coins", "grass", "moon", "rocket", "text", "clock"]
HELD_OUT = ["camera", "coffee", "gravel", "immunohistochemistry"]


def load_photograph(name):
    image = getattr(data, name)()
    return util.img_as_uint(color.rgb2gray(image) if image.ndim == 3 else image)


def create_mosaic():
    def load_padded(name):
        return np.pad(load_photograph(name), ((0, 1001), (0, 750)), "symmetric")[:1001, :750]

    return np.block([[load_padded(name) for name in row] for row in (HELD_OUT[:2], HELD_OUT[2:])])


def downsample(images):
    return images.reshape(*images.shape[:-2], 1001, 2, 750, 2).mean(axis=(-3, -1), dtype=float)


def run_command(*arguments):
    start_time = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "keras_cycle", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds = time.monotonic() - start_time
    print(f"{arguments[0]}: {seconds:.0f} s, peak {usage.ru_maxrss / 2**10:.0f} MiB", flush=True)


def compute_psnr(image, truth):
    return 10 * np.log10(65535**2 / np.mean(np.square(image - truth, dtype=float)))


if __name__ == "__main__":
    out = Path(sys.argv[1])
    (out / "photographs").mkdir(parents=True, exist_ok=True)
    for name in TRAINING:
        tifffile.imwrite(out / "photographs" / f"{name}.tif", load_photograph(name))
    truth = create_mosaic().astype(float)
    measurement = downsample(truth).astype("float32")
    tifffile.imwrite(out / "mosaic.tif", measurement)

    flags = ["--operator", "downsample:2", "--minutes", "1", *sys.argv[2:]]
    run_command("train", "--data", out / "photographs", *flags, "--out", out / "run")
    flags = ["--measurements", out / "mosaic.tif", "--num_draws", "8", "--seed", "0"]
    run_command("sample", "--run", out / "run", *flags, "--out", out / "sampled")

    mean, draws = (
        tifffile.imread(out / f"sampled/mosaic_{kind}.tif") for kind in ("mean", "draws")
    )
    bicubic = np.asarray(
        Image.fromarray(measurement).resize((1500, 2002), Image.Resampling.BICUBIC)
    )
    print(f"PSNR of the mean of {len(draws)}: {compute_psnr(mean, truth):.2f}")
    print(f"PSNR of bicubic interpolation: {compute_psnr(bicubic, truth):.2f}")
    residual = abs(downsample(draws) - measurement).max()
    print(f"Largest difference from the measurement: {residual:.3f} of 65535")
