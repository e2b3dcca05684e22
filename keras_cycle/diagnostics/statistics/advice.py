"""What to try for each family of finding."""

CONFORMAL_ADVICE = (
    "For error bars, use conformal intervals: `lower` and `upper` from `sample`, or "
    "`ConformalCalibrator`."
)
UNEVEN_SPREAD_ADVICE = (
    "Do not narrow all the draws: that would make the uncertain values worse. "
    f"{CONFORMAL_ADVICE} If the data has a flat background or fixed limits, state its bounds."
)
NARROW_ADVICE = f"{CONFORMAL_ADVICE} For the draws themselves, add training data, or stop earlier."
WIDE_ADVICE = f"{CONFORMAL_ADVICE} For the draws themselves, train longer."
DIVERGENCE_ADVICE = "Check the draws' units. If they are right, train with a lower learning rate."
COLLAPSE_ADVICE = (
    f"Use a recipe that is trained on a likelihood or a proper score. {CONFORMAL_ADVICE}"
)

ADVICE_BY_FAMILY = {
    "spread": f"{CONFORMAL_ADVICE} For the draws themselves, train longer or on more data.",
    "bias": "Check that these cases are like the training data, in its units; then train longer.",
    "measurement": (
        "Check that the operator and its noise are those of the instrument; then train longer, "
        "or use a larger network."
    ),
    "correlation": (
        "Train longer, or compare recipes with `tune --objective energy`. Until then, do not take "
        "texture or gradients from single draws."
    ),
    "scale": (
        "Train longer, or on larger patches. Until then, check the verdict on regional sums before "
        "you average over areas."
    ),
    "tails": (
        "If the data has limits, state them as bounds; if it spans decades, model its logarithm. "
        "Until then, do not take extremes or exceedance probabilities from the draws."
    ),
    "modes": (
        "Look at the outlier among the examples. Add training cases like it, or use a recipe that "
        "is trained on a likelihood, which is penalised for a missing mode."
    ),
    "repeats": (
        "Draw with independent latents, and thin a Markov chain. If the data comes in steps, round "
        "the draws to them."
    ),
    "classifier": (
        "Compare the draws with the truth in the examples, and pass what differs as one of "
        "`statistics`. Longer training often helps."
    ),
    "yours": "For an interval of this quantity, fit a `ConformalCalibrator` to its values.",
}
