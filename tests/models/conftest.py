import keras
import numpy as np
import pytest

import keras_cycle as kc


def dense_network(sizes, outputs, *middle, **options):
    """One dense layer over its concatenated inputs: quick to compile on every backend."""
    inputs = [keras.Input((size,)) for size in sizes]
    hidden = keras.ops.concatenate(inputs, axis=-1)
    for layer in middle:
        hidden = layer(hidden)
    return keras.Model(
        inputs if len(inputs) > 1 else inputs[0], keras.layers.Dense(outputs, **options)(hidden)
    )


@pytest.fixture
def network():
    return dense_network


@pytest.fixture
def pairs():
    targets = np.random.default_rng(0).normal(size=(56, 3)).astype("float32")
    return targets[:, :2].copy(), targets


@pytest.fixture
def make_model():
    def make(optimizer="adam", seed=0, middle=(), **wiring):
        keras.utils.set_random_seed(seed)
        generator = dense_network([2, 4], 3, *middle)
        encoder, critic = dense_network([2, 3], 4), dense_network([3], 1, activation="tanh")
        model = kc.CycleModel(generator, encoder, critic, batch_size=8, **wiring)
        model.compile(optimizer)
        return model

    return make


@pytest.fixture
def make_scalar_model():
    """Makes a model of one weight `w`, from 0. On `constant_pairs`, it steps 0.1 to the target."""

    def make(update=None, loss=None, optimizer=None, **options):
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        table = kc.Table(
            {"generator": dense},
            {"generated": kc.Apply("generator", "measurement")},
            {"error": kc.Term(loss or keras.losses.MeanAbsoluteError(), "generated", "target")},
            {"descent": kc.Update(["generator"], ["error"], **update or {})},
        )
        model = kc.CycleModel(table=table, batch_size=1, seed=0, **options)
        model.compile(optimizer or keras.optimizers.SGD(0.1))
        return model

    return make


@pytest.fixture
def constant_pairs():
    return lambda case_count, target: (np.ones((case_count, 1)), np.full((case_count, 1), target))


@pytest.fixture
def assert_same_state():
    def assert_same(model, other, **tolerances):
        """Compares the weights and the optimizers: exactly, unless `tolerances` are given."""
        variable_lists = ([*m.weights, *m.optimizer.variables] for m in (model, other))
        for actual, expected in zip(*variable_lists, strict=True):
            np.testing.assert_allclose(
                actual.numpy(), expected.numpy(), **{"rtol": 0, **tolerances}, err_msg=actual.path
            )
        if not tolerances:
            assert model.position == other.position

    return assert_same
