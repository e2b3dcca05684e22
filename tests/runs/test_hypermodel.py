import keras
import keras_tuner
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import keras_cycle as kc
from keras_cycle.runs.tuning import trials
from keras_cycle.runs.tuning.search_space import SearchSpace

pytestmark = pytest.mark.usefixtures("fast_training")
MEASUREMENTS, TARGETS = np.random.default_rng(0).normal(size=(2, 64, 2)).astype("float32")
VALIDATION = MEASUREMENTS[32:], TARGETS[32:]


class Linear(kc.Recipe):
    """Quick to compile. It diverges if asked to."""

    name = "linear"

    rate: float = kc.setting(0.01, "The learning rate.", search=(0.001, 0.1))
    diverges: bool = kc.setting(False, "Whether the loss is NaN.", search=[False, True])

    def build(self, task):
        values = {
            "latent": kc.Apply(kc.layers.LatentNoise(2), "measurement"),
            "generated": kc.Apply("generator", "latent"),
        }
        weight = np.nan if self.diverges else 1.0
        terms = {"error": kc.Term(keras.losses.Huber(), "generated", "target", weight)}
        updates = {"generator": kc.Update(["generator"], ["error"])}
        networks = {"generator": keras.layers.Dense(2)}
        model = kc.CycleModel(table=kc.Table(networks, values, terms, updates))
        model.compile(keras.optimizers.SGD(self.rate))
        return model


def create_hypermodel(recipes=Linear, **options):
    return kc.RecipeHyperModel(recipes, MEASUREMENTS, TARGETS, preset="tiny", **options)


def test_arguments_of_build_reach_the_model():
    model = create_hypermodel("cvae", bounds=(-9, 9), latent_size=3).build(
        keras_tuner.HyperParameters()
    )
    assert (model.frame.bounds, model.latent_shape()) == ((-9, 9), (3,))


def test_space_is_the_declared_ranges_less_the_fixed_settings():
    hp = keras_tuner.HyperParameters()
    recipe, settings = SearchSpace(["cvae", Linear], "tiny", {"sigma": 0.2, "rate": 1}).declare(hp)
    space = {entry.name: entry for entry in hp.space}
    assert {name for name in space if not name.startswith("cvae.")} == {"recipe", "linear.diverges"}
    assert "cvae.sigma" not in space
    size = space["cvae.latent_size"]
    assert (size.min_value, size.max_value, size.sampling) == (8, 128, "log")
    assert (recipe, settings["beta_1"], settings["latent_size"]) == ("cvae", 0.9, 8)


@pytest.mark.parametrize(
    ("tuner_class", "options"),
    [
        pytest.param(keras_tuner.RandomSearch, {"max_trials": 2}, marks=pytest.mark.backend),
        (keras_tuner.BayesianOptimization, {"max_trials": 3, "num_initial_points": 2}),
        (keras_tuner.Hyperband, {"max_epochs": 2, "factor": 2}),
    ],
)
def test_each_tuner_finds_the_model_with_the_best_score(tuner_class, options, tmp_path):
    hypermodel = create_hypermodel(diverges=False, log_dir=tmp_path / "logs")
    tuner = tuner_class(hypermodel, seed=1, directory=tmp_path, **options)
    tuner.search(MEASUREMENTS, TARGETS, validation_split=0.5, verbose=0)

    results = tuner.oracle.trials.values()
    assert {trial.status for trial in results} == {"COMPLETED"}
    draws = tuner.get_best_models()[0].sample(VALIDATION[0], 8, seed=0)
    crps = kc.diagnostics.scores(VALIDATION[1], draws)["crps"].value
    assert min(trial.score for trial in results) == pytest.approx(crps)
    for trial in results:
        events = EventAccumulator(str(tmp_path / "logs" / f"trial_{trial.trial_id}")).Reload()
        (content,) = events.PluginTagToContent("hparams").values()
        hparams = metadata.parse_session_start_info_plugin_data(content).hparams
        assert hparams["rate"].number_value == trial.hyperparameters["linear.rate"]
        assert events.Scalars("0_final/crps")[0].value == pytest.approx(trial.score)
        run = tmp_path / "logs" / f"trial_{trial.trial_id}" / "train"
        assert EventAccumulator(str(run)).Reload().Scalars("2_losses/error")


@pytest.mark.filterwarnings("ignore:Training diverged")
def test_search_over_two_recipes_continues_after_a_diverged_trial(tmp_path):
    tuner = keras_tuner.RandomSearch(
        create_hypermodel([Linear, "cvae"], diverges=True),
        objective=keras_tuner.Objective("val_energy", "min"),
        max_trials=3,
        seed=1,
        directory=tmp_path,
    )
    tuner.search(MEASUREMENTS, TARGETS, validation_data=VALIDATION, verbose=0)
    outcomes = {(t.hyperparameters["recipe"], t.status) for t in tuner.oracle.trials.values()}
    assert outcomes == {("linear", "FAILED"), ("cvae", "COMPLETED")}


def test_best_model_keeps_its_recalibration(tmp_path):
    tuner = keras_tuner.RandomSearch(
        create_hypermodel("flow-matching"), max_trials=1, directory=tmp_path
    )
    measurements, targets = VALIDATION[0], 3 * VALIDATION[1]
    tuner.search(MEASUREMENTS, TARGETS, validation_data=(measurements, targets), verbose=0)
    model = tuner.get_best_models()[0]
    crps = kc.diagnostics.scores(targets, model.sample(measurements, 8, seed=0))["crps"]
    assert crps.value == pytest.approx(tuner.oracle.get_best_trials()[0].score)
    assert float(model.generator.spread.numpy()) > 2  # The targets are three times as spread.


def test_sorted_data_is_scored_on_cases_that_were_not_trained_on(monkeypatch):
    targets = np.linspace(0, 1, 400, dtype="float32").reshape(200, 2)
    hypermodel = create_hypermodel()
    hp = keras_tuner.HyperParameters()
    model, calls = hypermodel.build(hp), {}
    monkeypatch.setattr(model, "fit", lambda **arguments: calls.update(arguments))
    monkeypatch.setattr(
        trials,
        "compute_validation_scores",
        lambda _, cases: calls.update(scored=cases) or {"crps": kc.diagnostics.Estimate(0, 0)},
    )
    with pytest.warns(UserWarning, match="sorted data"):
        hypermodel.fit(hp, model, targets, targets, validation_split=0.25)
    scored = calls["scored"].targets
    np.testing.assert_array_equal(scored, calls["validation_data"][1])
    np.testing.assert_array_equal(np.sort(np.r_[calls["y"], scored], axis=0), targets)
    assert scored.min() < 0.1


def search_with(tmp_path, hypermodel, hp=None, data=(MEASUREMENTS, TARGETS), **options):
    """Returns a finished search, and the model of each execution."""
    models = []
    record = keras.callbacks.LambdaCallback()
    record.set_model = lambda model: models.append(model)
    options = {"max_trials": 2, "seed": 1, "directory": tmp_path, "hyperparameters": hp} | options
    validation = options.pop("validation_data", VALIDATION)
    tuner = keras_tuner.RandomSearch(hypermodel, hypermodel.objective, **options)
    tuner.search(*data, validation_data=validation, callbacks=[record], verbose=0)
    return tuner, list(dict.fromkeys(models))


@pytest.mark.parametrize("name", ["rate", "linear.rate"])
def test_users_hyperparameters_replace_or_extend_the_space(name, tmp_path):
    hp = keras_tuner.HyperParameters()
    hp.Float(name, 1e-5, 2e-5)
    hp.Fixed("linear.diverges", False)
    hp.Choice("linear.batch_size", [7])
    _, models = search_with(tmp_path, create_hypermodel(), hp)
    rates = {float(model.optimizer.learning_rate.numpy()) for model in models}
    assert len(rates) == 2
    assert all(1e-5 <= rate <= 2e-5 for rate in rates)
    assert {model.batch_size for model in models} == {7}


@pytest.mark.parametrize("name", ["linear.rat", "linear.diverges"])
def test_hyperparameter_with_no_effect_is_refused_by_name(name, tmp_path):
    hp = keras_tuner.HyperParameters()
    hp.Fixed(name, 1)
    with pytest.raises(ValueError, match=f"no searchable setting named '{name}'"):
        search_with(tmp_path, create_hypermodel(diverges=False), hp)


def test_defaults_come_first_and_executions_share_their_seeds(tmp_path):
    hypermodel = create_hypermodel(diverges=False, seed=5)
    tuner, models = search_with(tmp_path, hypermodel, executions_per_trial=2)
    seeds = [model.position.seed for model in models]
    assert seeds[:2] == seeds[2:]
    assert seeds[0] != seeds[1]
    rates = [float(model.optimizer.learning_rate.numpy()) for model in models]
    assert rates[:2] == pytest.approx([0.01, 0.01])
    assert rates[2] == rates[3] != rates[0]
    first = tuner.oracle.get_trial("0")
    assert first.hyperparameters["linear.rate"] == 0.01
    assert set(first.metrics.metrics) == {"val_crps", "val_energy", "val_spread_skill"}


def test_build_takes_the_arguments_of_a_trial():
    hypermodel, hp = create_hypermodel("cvae", sigma=0.2), keras_tuner.HyperParameters()
    hp.values["cvae.beta_1"] = "0.5"
    recipe, arguments = hypermodel.get_build_arguments(hp)
    assert (arguments["beta_1"], arguments["sigma"]) == (0.5, 0.2)
    assert (
        kc.build(recipe, MEASUREMENTS, TARGETS, **arguments).optimizer["autoencoder"].beta_1 == 0.5
    )


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return tuple(array[16 * index : 16 * index + 16] for array in VALIDATION)


def test_dataset_serves_for_building_training_and_validation(tmp_path):
    hypermodel = kc.RecipeHyperModel(Linear, Batches(), diverges=False)
    options = {"data": [Batches()], "validation_data": Batches(), "max_trials": 1}
    tuner, (model,) = search_with(tmp_path, hypermodel, **options)
    crps = kc.diagnostics.scores(VALIDATION[1], model.sample(VALIDATION[0], 8, seed=0))["crps"]
    assert tuner.oracle.get_trial("0").score == pytest.approx(crps.value)


def test_invalid_arguments_are_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match="Did you mean rate"):
        create_hypermodel(rat=1)
    with pytest.raises(ValueError, match="must be crps or energy"):
        create_hypermodel(objective="val_loss")
    tuner = keras_tuner.RandomSearch(create_hypermodel(), directory=tmp_path)
    with pytest.raises(ValueError, match="validation_split"):
        tuner.search(MEASUREMENTS, TARGETS)
