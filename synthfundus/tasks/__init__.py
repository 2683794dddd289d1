"""Trains the components of a model in order, then calibrates its filters.

`train` calls `request.resolve_request` and then `trainer.train_model`. For each component, a module
of `components` supplies the data and the loss, and `training.loop.train_network` optimizes it.
"""
