"""The description of a model as data: networks, values, loss terms and updates."""
