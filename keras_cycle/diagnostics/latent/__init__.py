"""Checks of an encoder and a generator: cycle errors and the distribution of the latents."""
