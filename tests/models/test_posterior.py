import keras
import numpy as np
import pytest

import keras_cycle as kc
from keras_cycle.models.sampling import tiles

pytestmark = pytest.mark.backend


def test_draws_are_the_generator_on_numpys_normals_whatever_the_batch_size(make_model, pairs):
    model, measurements = make_model(), pairs[0][:5]
    latents = np.random.default_rng(3).standard_normal((5, 7, 4), np.float32)
    kernel = model.generator.get_weights()[0]
    expected = (measurements @ kernel[:2])[:, None] + latents @ kernel[2:]
    for batch_size in (None, 3, 16):
        draws = model.sample(measurements, 7, seed=3, batch_size=batch_size)
        np.testing.assert_allclose(draws, expected, atol=1e-5)
    np.testing.assert_allclose(
        model.generate(measurements, latents[:, 0]), expected[:, 0], atol=1e-5
    )
    assert not np.array_equal(model.sample(measurements), model.sample(measurements))


def test_encode_is_the_encoder(make_model, pairs):
    model = make_model()
    expected = np.c_[pairs] @ model.encoder.get_weights()[0]
    np.testing.assert_allclose(model.encode(*pairs), expected, atol=1e-5)


def test_sampling_says_what_is_wrong(make_model, pairs):
    model = make_model()
    model.measurement_range = (-3.0, 3.0)
    with pytest.warns(UserWarning, match="far outside the -3 to 3"):
        model.sample(255 * pairs[0], 1)
    with pytest.raises(ValueError, match="tied to the size"):
        model.sample(pairs[1])
    with pytest.raises(ValueError, match="num_draws"):
        model.sample(pairs[0], 0)
    with pytest.raises(ValueError, match="requires a table value named 'log_density'"):
        model.log_likelihood(*pairs)


@pytest.mark.parametrize("standard_sizes", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_tiles_cover_each_position_once_and_keep_their_halo(rank, standard_sizes):
    halo_size, max_size = tiles.HALO_SIZES[rank], tiles.WINDOW_SIZES[rank][-1]
    large_window_sizes = set()
    for side in range(1, 3 * max_size, 1 + 2 * (max_size // 300)):
        positions = np.arange(side)
        created = tiles.create_tiles((side, *[1] * (rank - 1)), standard_sizes)
        cores = [positions[tile.window[0]][tile.core_in_window[0]] for tile in created]
        np.testing.assert_array_equal(np.concatenate(cores), positions)
        (window_size,) = {len(positions[tile.window[0]]) for tile in created}
        if side >= tiles.WINDOW_SIZES[rank][0]:
            large_window_sizes.add(window_size)
        for (window, *_), (core, *_) in created:
            assert window.start % 2 == 0
            assert 0 <= window.start < window.stop <= min(side, window.start + max_size + 1)
            assert core.start == 0 or core.start - window.start >= halo_size
            assert core.stop == side or window.stop - core.stop >= halo_size
    assert (len(large_window_sizes) <= 6) == standard_sizes


def test_a_tiled_draw_equals_the_whole_one():
    inputs = [keras.Input((None, None, 1)), keras.Input((None, None, 3))]
    mixed = keras.layers.Conv2D(4, 9, padding="same")(keras.ops.concatenate(inputs, -1))
    generator = keras.Model(inputs, keras.ops.depth_to_space(mixed, 2))
    values = {
        "latent": kc.Apply(kc.layers.LatentNoise((None, None, 3)), "measurement"),
        "generated": kc.Apply("generator", "measurement", "latent"),
    }
    model = kc.CycleModel(table=kc.Table({"generator": generator}, values, {}, {}), any_size=True)
    model.build((None, 8, 8, 1), (None, 16, 16, 1))
    random = np.random.default_rng(0)
    for sides in [(3, 5), (301, 170)]:
        arrays = [
            random.normal(size=(1, *sides, channels)).astype("float32") for channels in (1, 3)
        ]
        whole = keras.ops.convert_to_numpy(generator(arrays))
        np.testing.assert_allclose(model.generate(*arrays), whole, atol=1e-4)
