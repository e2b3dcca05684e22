import keras
import numpy as np
import pytest

import keras_cycle as kc


@pytest.fixture
def channels_first():
    keras.config.set_image_data_format("channels_first")
    yield
    keras.config.set_image_data_format("channels_last")


def build_paper_model(side):
    targets = np.random.default_rng(0).uniform(-1, 1, (6, side, side, 1)).astype("float32")
    operator = kc.operators.Downsample(2)
    pairs = operator(targets), targets
    settings = {"preset": "paper", "noise_epochs": 0, "critic_steps": 1}
    return kc.build("two-cycle", *pairs, operator=operator, **settings), pairs


def test_paper_preset_has_published_parameter_counts():
    model, _ = build_paper_model(side=14)
    counts = [network.count_params() for network in (model.generator, model.encoder, model.critic)]
    assert counts == [3_988_769, 4_155_484, 3_478_945]


def test_one_cycle_of_paper_preset_updates_every_kernel():
    model, pairs = build_paper_model(side=4)
    model.run_eagerly = True  # Quicker than compiling, for a single step of each update.
    initial = {name: network.get_weights() for name, network in model.table.networks.items()}
    model.fit(*pairs, batch_size=2, epochs=1, verbose=0)
    for name, network in model.table.networks.items():
        for weight, initial_value in zip(network.weights, initial[name], strict=True):
            assert np.isfinite(weight.numpy()).all()
            assert weight.name != "kernel" or (weight.numpy() != initial_value).any(), weight.path


@pytest.mark.backend
@pytest.mark.parametrize(
    ("measurement_shape", "target_shape", "axes"),
    [
        ((5, 3, 3), (15, 9, 3), None),
        ((33, 40), (33, 40), None),
        ((6,), (7, 7, 2), None),
        ((4, 4, 1), (5,), None),
        ((3, 3, 1), (7, 8, 1), None),
        ((), (), None),
        ((11, 2), (33, 2), "XC"),
        ((2, 1, 5, 3), (2, 3, 5, 3), "CZYX"),
    ],
)
def test_networks_accept_any_shapes(measurement_shape, target_shape, axes):
    rng = np.random.default_rng(0)
    measurements, targets = (rng.normal(size=(8, *s)) for s in (measurement_shape, target_shape))
    model = kc.build("two-cycle", measurements, targets, preset="tiny", axes=axes)
    draws = keras.ops.convert_to_numpy(model(measurements))
    assert draws.shape == targets.shape
    assert np.isfinite(draws).all()
    assert model.critic.count_params() < 20_000


def compute_network_outputs():
    rng = np.random.default_rng(0)
    conditions, targets = (rng.normal(size=(2, *shape)) for shape in [(2, 3, 2), (4, 6, 3)])
    shapes, architecture = ((2, 3, 2), (4, 6, 3)), kc.networks.ARCHITECTURES["tiny"]
    keras.utils.set_random_seed(0)
    outputs = [
        kc.networks.generator(*shapes, 3, architecture)([conditions, np.ones((2, 3))]),
        kc.networks.encoder(*shapes, 3, architecture)([conditions, targets]),
        kc.networks.critic(*shapes, architecture)([conditions, targets]),
    ]
    return np.concatenate([keras.ops.convert_to_numpy(output).ravel() for output in outputs])


@pytest.mark.backend
def test_networks_ignore_image_data_format(request):
    expected = compute_network_outputs()
    request.getfixturevalue("channels_first")
    np.testing.assert_array_equal(compute_network_outputs(), expected)
