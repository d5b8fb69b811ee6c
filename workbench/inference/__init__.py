"""Inference algorithms that the models share: Gaussian smoothing, HMM forward-backward and regression."""
