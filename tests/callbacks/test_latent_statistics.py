import copy
import warnings

import keras
import numpy as np
import pytest
from scipy import special
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_cycle as kc

SIZE = 3
RNG = np.random.default_rng(0)
MEASUREMENTS, TARGETS = RNG.normal(size=(2, 200, SIZE)).astype("float32")
TARGETS[:, 1] = TARGETS[:, 0]
TARGETS[:, 2] = 0.5


def make_linear_network(name, gain):
    """Multiplies the second of its two inputs by `gain`."""
    inputs = [keras.Input((SIZE,)), keras.Input((SIZE,))]
    start = keras.initializers.Identity(gain)
    layer = keras.layers.Dense(SIZE, use_bias=False, kernel_initializer=start)
    return keras.Model(inputs, layer(inputs[1]), name=name)


def make_known_model(generator_gain=1.0, encoder_gain=1.0, learning_rate=0.0):
    keras.utils.set_random_seed(0)
    critic = keras.Sequential([keras.Input((SIZE,)), keras.layers.Dense(1)])
    networks = (
        make_linear_network("generator", generator_gain),
        make_linear_network("encoder", encoder_gain),
        critic,
    )
    model = kc.CycleModel(*networks, critic_steps=2, batch_size=25)
    model.compile(keras.optimizers.SGD(learning_rate), run_eagerly=True)  # Few steps follow.
    return model


def fit_and_read_events(model, directory, *data, time_share=0.03, **options):
    callback = copy.deepcopy(kc.callbacks.LatentStatistics(directory, time_share))
    model.fit(*(data or (MEASUREMENTS, TARGETS)), callbacks=[callback], verbose=0, **options)
    return read_events(directory / ("validation" if "validation_split" in options else "train"))


def read_events(directory):
    return EventAccumulator(str(directory), {"images": 0, "histograms": 0}).Reload()


def read_last_scalars(directory):
    """Returns each scalar's last value, by its tag without the group."""
    events = read_events(directory)
    tags = events.Tags()["scalars"]
    return {tag.partition("/")[2]: events.Scalars(tag)[-1].value for tag in tags}


def get_steps(events, tag):
    return [event.step for event in events.Scalars(tag)]


@pytest.mark.backend
def test_logs_what_numpy_computes_on_the_validation_cases(tmp_path):
    model = make_known_model(encoder_gain=2.0)
    events = fit_and_read_events(model, tmp_path, validation_split=0.5)
    tags = events.Tags()
    train, last, reference = (
        read_last_scalars(tmp_path / run) for run in ("train", "validation", "reference")
    )
    encoded = 2 * TARGETS[100:]

    assert min(tags["scalars"]).startswith("1_quality/")
    assert last["encoded/mean"] == pytest.approx(encoded.mean(), abs=1e-5)
    assert last["encoded/spread"] == pytest.approx(encoded.std(0).mean(), abs=1e-5)
    assert last["encoded/active_dimensions"] == 2
    # One of the three pairs of dimensions is equal.
    assert last["encoded/pairwise_correlation"] == pytest.approx(3**-0.5)
    assert last["cycled/active_dimensions"] == 3
    # Latents of spread 2 have a KL of (4 - 1) / 2 - log(2), and an error of the mean |z|.
    assert last["cycled/batch_kl"] == pytest.approx(1.5 - np.log(2), abs=0.25)
    assert last["cycle_error"] == pytest.approx(0.798, abs=0.1)
    if_normal = (np.log(50) - special.digamma(49.5)) / 2
    assert reference["cycled/batch_kl"] == pytest.approx(if_normal, rel=1e-3)
    error = np.square(TARGETS[100:]).mean() + 1 / 4  # Of the mean of four standard normal draws.
    assert last["spread_skill"] == pytest.approx(np.sqrt(5 / 4 / error), rel=0.1)
    below = special.ndtr(TARGETS[100:])
    assert last["coverage"] == pytest.approx(np.mean(1 - below**4 - (1 - below) ** 4), abs=0.07)
    assert reference["coverage"] == pytest.approx(0.6)
    assert last["crps"] > 0
    assert {"steganography_probe", "steganography_control"} <= last.keys()
    assert train["critic_steps"] == 2
    for term in model.table.terms:
        assert last[term] == pytest.approx(model.history.history[f"val_{term}"][-1])
        assert train[term] == pytest.approx(model.history.history[term][-1])

    histogram = events.Histograms("3_latents/encoded/values")[-1].histogram_value
    assert (histogram.num, sum(histogram.bucket)) == (300, 300)
    assert (histogram.min, histogram.max) == (encoded.min(), encoded.max())
    for kind in ("values", "means", "spreads"):
        assert {f"3_latents/encoded/{kind}", f"3_latents/cycled/{kind}"} <= set(tags["histograms"])
    pictures = {"draws", "rank_histogram", "cycle", "moments"}
    pictures |= {"encoded/correlations", "cycled/correlations"}
    assert {tag.partition("/")[2] for tag in tags["images"]} == pictures


@pytest.mark.backend
@pytest.mark.filterwarnings("ignore:After epoch")
def test_logs_the_scheduled_learning_rate_and_the_unclipped_gradient_norm(tmp_path):
    table = kc.Table(
        {"generator": keras.layers.Dense(1, kernel_initializer="zeros")},
        {"generated": kc.Apply("generator", "measurement")},
        {"error": kc.Term(keras.losses.MeanAbsoluteError(), "generated", "target")},
        {"descent": kc.Update(["generator"], ["error"], decay=True)},
    )
    model = kc.CycleModel(table=table)
    model.compile(keras.optimizers.SGD(0.5, global_clipnorm=0.1))
    fit_and_read_events(model, tmp_path, np.full((4, 2), 2.0), np.ones((4, 1)))
    last = read_last_scalars(tmp_path / "train")
    assert last["learning_rate/descent"] == pytest.approx(0.5 / 50)  # The warm-up's first step.
    assert last["gradient_norm/descent"] == pytest.approx(np.linalg.norm([2, 2, 1]))


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ((1, 1), []),
        ((1, 0.01), ["encoder has collapsed: it gives real targets"]),
        ((0.01, 1), ["generator all but ignores z", "collapsed: it gives the generator's draws"]),
    ],
)
def test_warns_once_of_each_fault(gains, expected, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit_and_read_events(make_known_model(*gains), tmp_path, epochs=2, time_share=1)
    messages = [str(w.message) for w in caught if str(w.message).startswith("After epoch 1")]
    assert len(messages) == len(expected)
    assert all(words in message for words, message in zip(expected, messages, strict=True))
    assert not any("epoch 2" in str(warning.message) for warning in caught)


def test_with_no_time_to_spare_it_looks_at_the_first_and_last_epoch(tmp_path):
    events = fit_and_read_events(make_known_model(), tmp_path, epochs=3, time_share=0)
    assert get_steps(events, "2_losses/loss") == [1, 2, 3]
    assert get_steps(events, "1_quality/crps") == [1, 3]


def test_it_changes_nothing_in_training(tmp_path):
    watched, alone = make_known_model(learning_rate=0.01), make_known_model(learning_rate=0.01)
    fit_and_read_events(watched, tmp_path, epochs=2, time_share=1)
    alone.fit(MEASUREMENTS, TARGETS, epochs=2, verbose=0)
    for one, other in zip(watched.get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("gain", [np.nan, 3e8])
def test_a_diverged_model_logs_only_its_losses(gain, tmp_path):
    model = make_known_model(generator_gain=gain)
    model.default_callbacks.clear()
    events = fit_and_read_events(model, tmp_path)
    assert all(tag.startswith(("2_losses/", "4_optimizer/")) for tag in events.Tags()["scalars"])
    assert get_steps(events, "2_losses/loss") == [1]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return MEASUREMENTS[index:100:4], TARGETS[index:100:4]


def test_reads_a_dataset_and_takes_a_generators_last_batch(tmp_path):
    events = fit_and_read_events(make_known_model(), tmp_path / "dataset", Batches())
    assert events.Scalars("3_latents/encoded/mean")[0].value == pytest.approx(TARGETS[:100].mean())
    model = make_known_model()
    events = fit_and_read_events(model, tmp_path / "generator", iter(Batches()), steps_per_epoch=4)
    assert model.position.step == 4
    expected = TARGETS[3:100:4].mean()
    assert events.Scalars("3_latents/encoded/mean")[0].value == pytest.approx(expected)
    assert get_steps(events, "2_losses/loss") == [1]


@pytest.mark.filterwarnings("ignore:After epoch")
@pytest.mark.parametrize("recipe", kc.registry.recipes())
def test_works_with_every_recipe(recipe, tmp_path):
    operator, targets = (
        kc.operators.Downsample(2),
        np.random.default_rng(0).normal(size=(16, 4, 4, 1)),
    )
    model = kc.build(recipe, operator(targets), targets, operator=operator, preset="tiny")
    model.run_eagerly = True  # One step does not repay its compilation.
    tags = fit_and_read_events(model, tmp_path, operator(targets), targets, epochs=1).Tags()
    assert "1_quality/draws" in tags["images"]
    assert ("3_latents/cycle" in tags["images"]) == model.has_encoder


@pytest.mark.filterwarnings("ignore:After epoch")
@pytest.mark.parametrize(
    ("axes", "shape", "expected_size"),
    [("XC", (8, 2), (600, 280)), ("CYX", (2, 4, 8), (600, 212)), ("ZYX", (2, 4, 8), (600, 212))],
)
def test_plots_signals_as_curves_and_volumes_as_slices(axes, shape, expected_size, tmp_path):
    targets = RNG.normal(size=(16, *shape))
    model = kc.build("flow-matching", targets, targets, axes=axes, preset="tiny")
    model.run_eagerly = True
    events = fit_and_read_events(model, tmp_path, targets, targets, epochs=1)
    image = events.Images("1_quality/draws")[0]
    assert (image.width, image.height) == expected_size


def test_logs_any_encoder_of_a_stock_model(tmp_path):
    encoder = keras.layers.Dense(2)
    model = keras.Sequential([encoder, keras.layers.Dense(SIZE)])
    model.compile(loss="mse")
    with pytest.raises(TypeError, match=r"`encoder` and `data`.* Received: Sequential"):
        fit_and_read_events(model, tmp_path)
    callback = kc.callbacks.LatentStatistics(tmp_path, encoder=encoder, data=TARGETS)
    model.fit(TARGETS, TARGETS, epochs=2, callbacks=[callback], verbose=0)
    kernel, bias = encoder.get_weights()
    spread = read_last_scalars(tmp_path / "validation")["encoded/spread"]
    assert spread == pytest.approx((TARGETS @ kernel + bias).std(0).mean(), rel=1e-4)
    assert get_steps(read_events(tmp_path / "train"), "2_losses/loss") == [1, 2]
