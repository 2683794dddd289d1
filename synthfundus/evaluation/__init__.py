"""Evaluation of synthetic sets and models: reports, severity sweeps and counterfactuals."""
