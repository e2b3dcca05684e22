"""`CycleModel` as a Keras model: data sources, callbacks, saving and any networks."""

import keras
import numpy as np
import pytest

import keras_cycle as kc

pytestmark = pytest.mark.backend


class Pairs(keras.utils.PyDataset):
    def __init__(self, pairs):
        super().__init__()
        self.pairs = pairs

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return tuple(array[8 * index :][:8] for array in self.pairs)


def tf_data(pairs):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(pairs).batch(8)


def data_loader(pairs):
    import torch

    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, pairs))
    return torch.utils.data.DataLoader(dataset, batch_size=8)


def test_every_source_trains_alike(make_model, pairs, assert_same_state, tmp_path):
    # One model serves all sources, so that its steps are compiled once.
    model, expected = (make_model(critic_patience=1, critic_max_steps=3) for _ in range(2))
    model.save_weights(tmp_path / "initial.weights.h5")
    model.fit(*pairs, validation_data=pairs, shuffle=False, verbose=0)
    model.save_weights(tmp_path / "trained.weights.h5")
    expected.load_weights(tmp_path / "trained.weights.h5")
    for source in (Pairs, tf_data, data_loader):
        model.load_weights(tmp_path / "initial.weights.h5")
        assert model.position.step == 0
        model.fit(source(pairs), validation_data=source(pairs), shuffle=False, verbose=0)
        assert_same_state(model, expected)


def test_a_model_saved_inside_the_critic_loop_continues_exactly(
    make_model, pairs, assert_same_state, tmp_path
):
    middle = [keras.layers.Dropout(0.3), keras.layers.BatchNormalization()]
    model = make_model(middle=middle, critic_patience=2, critic_max_steps=4, noise_epochs=3)
    model.save_weights(tmp_path / "initial.weights.h5")
    path, resumed = tmp_path / "2-3.keras", None
    for data in (pairs, [Pairs(pairs)]):
        model.load_weights(tmp_path / "initial.weights.h5")
        saver = keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}-{batch}.keras", save_freq=10)
        model.fit(*data, epochs=3, validation_data=pairs, callbacks=[saver], verbose=0)
        resumed = resumed or keras.saving.load_model(path)
        resumed.load_weights(path)
        assert (resumed.position.epoch, resumed.position.batch) == (1, 3)
        assert resumed.position.phase_steps > 0
        resumed.fit(*data, epochs=3, initial_epoch=1, validation_data=pairs, verbose=0)
        assert_same_state(model, resumed)


def test_backup_and_restore_resumes_exactly(make_model, pairs, assert_same_state, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def create_backup():
        return keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))

    unbroken, resumed = make_model(), make_model(seed=1)
    unbroken.save_weights(tmp_path / "initial.weights.h5")
    with pytest.raises(KeyboardInterrupt):
        callbacks = [create_backup(), keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)]
        unbroken.fit(*pairs, epochs=4, callbacks=callbacks, verbose=0)
    assert resumed.fit(*pairs, epochs=4, callbacks=[create_backup()], verbose=0).epoch == [2, 3]
    unbroken.load_weights(tmp_path / "initial.weights.h5")
    unbroken.fit(*pairs, epochs=4, verbose=0)
    assert_same_state(resumed, unbroken)
    assert resumed.fit(*pairs, verbose=0).epoch == [0]


def test_stock_callbacks(make_model, pairs, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model = make_model()
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.05 * (epoch < 1)),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    history = model.fit(*pairs, epochs=9, validation_split=2 / 7, callbacks=callbacks, verbose=0)
    assert len(history.epoch) == 3
    assert len(set(history.history["val_loss"])) == 1
    assert history.history["learning_rate_critic"] == pytest.approx([0.05, 0, 0])
    logged = EventAccumulator(str(tmp_path / "train")).Reload().Tags()["tensors"]
    assert {f"epoch_{term}" for term in model.table.terms} <= set(logged)


def test_each_update_follows_its_own_schedule(make_model, pairs):
    halving = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    model = make_model(keras.optimizers.Adam(halving), critic_steps=5)
    model.fit(*pairs, verbose=0)
    rates = {name: float(model.optimizer[name].learning_rate) for name in model.table.updates}
    assert rates == pytest.approx({"generator": 1 / 2, "encoder": 1 / 2, "critic": 1 / 32})


def test_the_groups_learning_rate_reads_and_sets_its_members(make_model):
    optimizer = make_model(keras.optimizers.SGD(0.5)).optimizer
    assert float(optimizer.learning_rate) == 0.5
    optimizer.learning_rate = 0.25
    assert [member.learning_rate.numpy() for member in optimizer.optimizers] == [0.25] * 3
    optimizer["critic"].learning_rate = 0.125
    with pytest.raises(AttributeError, match=r"model.optimizer\[name\].learning_rate"):
        float(optimizer.learning_rate)


def test_swap_ema_weights_validates_the_average_under_loss_scaling(
    make_scalar_model, constant_pairs
):
    average = keras.optimizers.SGD(0.125, use_ema=True, ema_momentum=0.5)
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = make_scalar_model(optimizer=average)
    finally:
        keras.config.set_dtype_policy("float32")
    pairs, callbacks = constant_pairs(2, 1.0), [keras.callbacks.SwapEMAWeights()]
    history = model.fit(*pairs, validation_data=pairs, callbacks=callbacks, verbose=0).history
    assert isinstance(model.optimizer["descent"], keras.optimizers.LossScaleOptimizer)
    assert history["val_error"] == pytest.approx([1 - (0.125 + 0.25) / 2])


def test_predict_draws_new_noise_after_calls_with_fixed_seeds(make_model, pairs):
    model, draws = make_model(), []
    for _ in range(2):
        model.encode(*pairs)
        model.test_on_batch(*pairs)
        draws.append(model.predict(pairs[0], batch_size=56, verbose=0))
    assert (draws[0] != draws[1]).all()


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_with_a_last_batch_of_one(make_model, pairs, policy):
    keras.config.set_dtype_policy(policy)
    try:
        model = make_model(critic_steps=1)
    finally:
        keras.config.set_dtype_policy("float32")
    before = model.get_weights()
    history = model.fit(*(array[:9] for array in pairs), epochs=18, verbose=0)
    scaled = [
        isinstance(o, keras.optimizers.LossScaleOptimizer) for o in model.optimizer.optimizers
    ]
    assert scaled == [policy == "mixed_float16"] * 3
    assert np.isfinite(list(history.history.values())).all()
    for old, new in zip(before, model.get_weights(), strict=True):
        assert np.isfinite(new).all()
        assert (old != new).any()


def test_only_a_networks_own_update_moves_its_batch_statistics(make_model, pairs):
    normalization = keras.layers.BatchNormalization()
    model, means = make_model(middle=[normalization]), []
    for _ in range(3):
        model.train_on_batch(*pairs)
        means.append(normalization.moving_mean.numpy())
    assert means[0].any()
    np.testing.assert_array_equal(means[0], means[2])


def test_a_networks_own_regularizers_count(network, pairs):
    regularizers = {"kernel_regularizer": keras.regularizers.L2(1.0), "activity_regularizer": "l1"}
    encoder = network([2, 3], 4, **regularizers)
    only = {"latent_weight": 1e-9, "encoded_kl_weight": 0, "cycled_kl_weight": 0}
    model = kc.CycleModel(network([2, 4], 3), encoder, network([3], 1), **only)
    model.generator.trainable = False
    model.compile("sgd")
    squares = np.square(encoder.get_weights()[0]).sum()
    assert squares < model.train_on_batch(*pairs, return_dict=True)["encoder_loss"] < squares + 0.1
    assert np.square(encoder.get_weights()[0]).sum() == pytest.approx(squares * 0.98**2, rel=1e-3)


class Subclassed(keras.Model):
    def __init__(self, outputs):
        super().__init__()
        self.dense = keras.layers.Dense(outputs)

    def call(self, inputs):
        return self.dense(keras.ops.concatenate(keras.tree.flatten(inputs), axis=-1))


def test_unbuilt_subclassed_networks_take_their_shapes_from_the_data(pairs):
    generator, encoder, critic = Subclassed(3), Subclassed(5), keras.Sequential([Subclassed(1)])
    model = kc.CycleModel(generator, encoder, critic)
    model.compile()
    model.fit(*pairs, batch_size=8, verbose=0)
    assert (model.generator, model.encoder, model.critic) == (generator, encoder, critic)
    assert model.encode(*pairs).shape == (56, 5)
    assert model.sample(pairs[0], 2).shape == (56, 2, 3)


def test_mistakes_get_a_message(make_model, network, pairs):
    model, (measurements, targets) = make_model(), pairs
    with pytest.raises(ValueError, match="same cases"):
        model.fit(measurements, targets[:5])
    with pytest.raises(ValueError, match="targets must have no missing values"):
        model.fit(measurements, targets * [1, 1, np.nan])
    with pytest.raises(ValueError, match=r"must have shape \(2,\). Received: \(3,\)"):
        model.fit(targets, measurements)
    with pytest.raises(ValueError, match="one for each of"):
        model.compile({"generator": "adam"})
    with pytest.raises(TypeError, match="a generator, an encoder and a critic"):
        kc.CycleModel(network([2, 4], 3))
    with pytest.raises(ValueError, match=r"inputs of value 'generated'.*Received: 'noise'"):
        kc.Table({"g": network([2], 3)}, {"generated": kc.Apply("g", "noise")}, {}, {})
