"""Exported samplers, in a process that has neither this package nor Keras's layers."""

import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_cycle as kc

OPERATOR = kc.operators.Downsample(2)
TARGETS = np.random.default_rng(0).normal(50, 9, (16, 8, 8)).astype("float32")
SERVER = """
import sys
sys.modules["keras_cycle"] = None
import numpy as np, tensorflow as tf
inputs = np.load("inputs.npz")
sampler, replica = tf.saved_model.load("sampler"), tf.saved_model.load("sampler")
draws = [one.serve(inputs["measurements"]) for one in (sampler, sampler, replica)]
np.savez("outputs.npz", draws=draws, generated=sampler.generate(**inputs))
"""


def build_model(recipe, **options):
    """Returns a model with random weights, since output layers start at zero."""
    model = kc.build(
        recipe, OPERATOR(TARGETS), TARGETS, operator=OPERATOR, preset="tiny", seed=0, **options
    )
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + rng.normal(0, 0.05, weight.shape))
    return model


def create_inputs(model, shape):
    rng = np.random.default_rng(1)
    latents = rng.standard_normal((shape[0], *model.latent_shape(shape[1:])), "float32")
    return {"measurements": rng.normal(50, 4, shape).astype("float32"), "latents": latents}


@pytest.mark.parametrize(
    ("recipe", "signature"),
    [
        pytest.param("flow-matching", None, marks=pytest.mark.backend),
        ("autoregressive", [keras.InputSpec(shape=(None, 6, 10))]),
    ],
)
def test_saved_model_gives_new_matching_draws_of_another_size(recipe, signature, tmp_path):
    keras.utils.set_random_seed(0)
    model = build_model(recipe, patches=True)
    model.export(tmp_path / "sampler", verbose=False, input_signature=signature)
    inputs = create_inputs(model, (3, 6, 10))
    np.savez(tmp_path / "inputs.npz", **inputs)
    subprocess.run([sys.executable, "-c", SERVER], cwd=tmp_path, check=True)

    outputs = np.load(tmp_path / "outputs.npz")
    np.testing.assert_allclose(outputs["generated"], model.generate(**inputs), atol=1e-2)
    first, *others = outputs["draws"]
    assert all(np.abs(first - other).mean() > 1 for other in others)
    block_means = outputs["draws"].reshape(3, 3, 6, 2, 10, 2).mean(axis=(3, 5))
    np.testing.assert_allclose(block_means, [inputs["measurements"]] * 3, atol=1e-3)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Exports in this process")
@pytest.mark.parametrize("recipe", ["two-cycle", "pix2pix", "invertible", "autoregressive"])
def test_loaded_model_exports_its_generate(recipe, tmp_path):
    import tensorflow as tf

    build_model(recipe).save(tmp_path / "model.keras")
    model = kc.load(tmp_path / "model.keras")
    model.export(tmp_path / "sampler", verbose=False)
    sampler, inputs = tf.saved_model.load(tmp_path / "sampler"), create_inputs(model, (3, 4, 4))
    np.testing.assert_allclose(sampler.generate(**inputs), model.generate(**inputs), atol=1e-2)
    assert sampler.serve(inputs["measurements"]).shape == (3, 8, 8)


@pytest.mark.backend
@pytest.mark.skipif(keras.backend.backend() != "torch", reason="The format needs torch")
def test_torch_format_takes_latents(tmp_path):
    import torch

    model = build_model("two-cycle")
    model.export(tmp_path / "sampler.pt2", "torch", verbose=False)
    inputs = create_inputs(model, (1, 4, 4))
    module = torch.export.load(tmp_path / "sampler.pt2").module()
    draws = module([torch.from_numpy(array) for array in inputs.values()])
    np.testing.assert_allclose(draws.detach(), model.generate(**inputs), atol=1e-2)
