"""The variant in which Hyatt and Lee found steganography."""

from keras_cycle_recipes.two_cycle import TrainedNetworks, TwoCycle


class TwoCycleOverlap(TwoCycle):
    """The paper's model, with both reconstruction terms training the generator and the encoder."""

    name = "two-cycle-overlap"

    target_trains: TrainedNetworks = "both"
    latent_trains: TrainedNetworks = "both"
