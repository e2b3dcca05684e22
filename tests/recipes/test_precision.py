"""Mixed precision, beside the same weights in float32."""

import keras
import numpy as np
import pytest

import keras_cycle as kc

OPERATOR = kc.operators.Downsample(2)
# Half precision cannot tell these values apart, so the data must not pass through it.
TARGETS = np.random.default_rng(0).normal(5000, 1, (8, 4, 4, 1)).astype("float32")
PAIRS = OPERATOR(TARGETS), TARGETS


@pytest.mark.backend
@pytest.mark.parametrize(
    ("recipe", "precision"), [("flow-matching", "mixed_bfloat16"), ("two-cycle", "mixed_float16")]
)
def test_mixed_precision_matches_float32_losses_and_draws(recipe, precision, tmp_path):
    full, half = (
        kc.build(recipe, *PAIRS, operator=OPERATOR, preset="tiny", seed=0, precision=policy)
        for policy in ("float32", precision)
    )
    assert keras.config.dtype_policy().name == "float32"
    full.run_eagerly = True  # The reference needs no compilation.
    expected, actual = (model.fit(*PAIRS, verbose=0).history for model in (full, half))
    # One batch trains the first update alone. The others' terms are evaluated after that step,
    # which loss scaling may skip.
    update_name, update = next(iter(full.table.updates.items()))
    total = f"{update_name}_loss" if len(full.table.updates) > 1 else "loss"
    assert actual[total] != expected[total] or recipe == "flow-matching"  # It starts at zero.
    for name in (total, *update.terms):
        assert actual[name] == pytest.approx(expected[name], rel=0.02, abs=0.01), name
    assert np.isfinite(list(actual.values())).all()

    half.save(tmp_path / "half.keras")
    loaded = kc.load(tmp_path / "half.keras")
    assert precision in {layer.dtype_policy.name for layer in loaded._flatten_layers()}
    draws = loaded.sample(PAIRS[0], 2, seed=0)
    full.set_weights(half.get_weights())  # Loss scaling may have skipped the step.
    np.testing.assert_allclose(draws, full.sample(PAIRS[0], 2, seed=0), atol=0.02)


@pytest.mark.backend
def test_float16_critic_skips_only_its_first_steps():
    model = kc.build(
        "two-cycle", *PAIRS, operator=OPERATOR, preset="tiny", seed=0, precision="mixed_float16"
    )
    model.run_eagerly = keras.backend.backend() != "jax"
    model.fit(*PAIRS, epochs=8, verbose=0)  # Four of these steps are the critic's.
    assert model.optimizer["critic"].iterations.numpy() >= 2


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="XLA is optional only there")
@pytest.mark.parametrize("recipe", [kc.registry.DEFAULT_RECIPE, "two-cycle"])
def test_every_update_trains_under_xla(recipe):
    # The gradient penalty of a convolutional critic takes half a minute to compile.
    pairs = [array.reshape(8, -1) for array in PAIRS] if recipe == "two-cycle" else PAIRS
    model = kc.build(recipe, *pairs, preset="tiny", seed=0)
    model.compile(model.optimizer, jit_compile=True)
    history = model.fit(*pairs, epochs=3, verbose=0).history
    assert model.jit_compile
    assert all(optimizer.iterations.numpy() for optimizer in model.optimizer.optimizers)
    assert np.isfinite(list(history.values())).all()


def test_unknown_precision_raises_value_error():
    with pytest.raises(ValueError, match="mixed_bfloat16"):
        kc.build("flow-matching", *PAIRS, precision="bfloat16")
