"""Hyatt and Lee's other way to tie a draw to its measurement."""

from keras_cycle_recipes.two_cycle import TwoCycle


class TwoCycleConditional(TwoCycle):
    """The paper's model, with a critic that sees the measurement and no consistency terms."""

    name = "two-cycle-conditional"

    conditional_critic: bool = True
