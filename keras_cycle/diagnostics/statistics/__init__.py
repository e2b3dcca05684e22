"""Rank statistics of targets among their draws, their tests, and the verdict and findings."""
