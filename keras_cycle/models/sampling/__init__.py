"""Draws, latents and likelihoods from a trained table."""
