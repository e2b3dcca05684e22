"""Which term trains which network, and with what weight, against the published definitions."""

import numpy as np
import pytest

import keras_cycle as kc

OPERATOR = kc.operators.Downsample(2)
TARGETS = np.random.default_rng(0).normal(size=(16, 4, 4, 1)).astype("float32")
MEASUREMENTS = OPERATOR(TARGETS)


def build_model(recipe, **settings):
    return kc.build(recipe, MEASUREMENTS, TARGETS, operator=OPERATOR, preset="tiny", **settings)


def get_term_weights(model, update):
    return {term: model.table.terms[term].weight for term in model.table.updates[update].terms}


@pytest.mark.parametrize("recipe", ["bicycle-gan", "bicycle-wgan"])
def test_bicycle_gan_is_wired_as_published(recipe):
    model = build_model(recipe)
    shared = {"cycled_realism": 1, "target_reconstruction": 10}
    latent_cycle = {"generated_realism": 1, "latent_reconstruction": 0.5}
    assert get_term_weights(model, "generator") == shared | latent_cycle
    assert get_term_weights(model, "encoder") == shared | {"kl": 0.01}
    assert len(model.encoder.inputs) == 1
    published = kc.registry.find(recipe).configure("paper")
    assert (published.latent_size, published.learning_rate, published.beta_1) == (8, 2e-4, 0.5)


def test_each_half_of_bicycle_gan_omits_the_other_cycle():
    target_half, latent_half = build_model("cvae-gan"), build_model("clr-gan")
    assert set(get_term_weights(target_half, "generator")) == {
        "cycled_realism",
        "target_reconstruction",
    }
    assert get_term_weights(target_half, "critic") == {
        "target_discrimination": 0.5,
        "cycled_discrimination": 0.5,
    }
    assert get_term_weights(latent_half, "encoder") == {"latent_reconstruction": 0.5}


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("two-cycle", set()),
        ("two-cycle-overlap", {"target_reconstruction", "latent_reconstruction"}),
    ],
)
def test_generator_and_encoder_share_expected_terms(recipe, expected):
    model = build_model(recipe)
    assert (
        get_term_weights(model, "generator").keys() & get_term_weights(model, "encoder") == expected
    )


def test_settings_rewire_bicycle_gan():
    model = build_model(
        "bicycle-wgan",
        target_trains="generator",
        latent_trains="encoder",
        conditional_encoder=True,
        cycled_realism_weight=0,
        generated_realism_weight=3,
    )
    assert get_term_weights(model, "generator") == {
        "generated_realism": 3,
        "target_reconstruction": 10,
    }
    assert get_term_weights(model, "encoder") == {"latent_reconstruction": 0.5, "kl": 0.01}
    assert set(get_term_weights(model, "critic")) == {"wasserstein", "generated_penalty"}
    assert len(model.encoder.inputs) == 2


@pytest.mark.parametrize("recipe", ["pix2pix", "cvae-gan"])
def test_zero_realism_weight_removes_critic_update(recipe):
    weight = "realism_weight" if recipe == "pix2pix" else "cycled_realism_weight"
    assert "critic" not in build_model(recipe, **{weight: 0}).table.updates


def test_encoder_only_updates_no_other_network():
    model = build_model("bicycle-gan", encoder_only=True)
    initial_weights = {
        name: network.get_weights() for name, network in model.table.networks.items()
    }
    model.run_eagerly = True
    model.fit(MEASUREMENTS, TARGETS, batch_size=8, verbose=0)
    changed = {
        name
        for name, network in model.table.networks.items()
        if not all(map(np.array_equal, initial_weights[name], network.get_weights(), strict=True))
    }
    assert changed == {"encoder"}


@pytest.mark.parametrize(
    ("loss", "on_real", "on_fake"),
    [
        ("cross_entropy", np.log1p(np.exp(-2)), np.log1p(np.exp(2))),
        ("least_squares", 1.0, 4.0),
    ],
)
def test_constant_discriminator_has_closed_form_losses(loss, on_real, on_fake):
    model = build_model("cgan", adversarial_loss=loss)
    *other_weights, _ = model.critic.get_weights()
    model.critic.set_weights([*map(np.zeros_like, other_weights), np.array([2.0])])
    model.run_eagerly = True
    logs = model.evaluate(MEASUREMENTS, TARGETS, verbose=0, return_dict=True)
    assert logs["generator_loss"] == pytest.approx(on_real, rel=1e-5)
    assert logs["critic_loss"] == pytest.approx((on_real + on_fake) / 2, rel=1e-5)


@pytest.mark.parametrize("recipe", kc.registry.recipes().values(), ids=kc.registry.recipes())
def test_search_ranges_contain_only_valid_values(recipe):
    ranges = {name: entry.search for name, entry in recipe.get_settings().items() if entry.search}
    assert ranges
    for name, search in ranges.items():
        for value in search:
            assert getattr(recipe.configure(**{name: value}), name) == value
