"""The linear dynamical system with Poisson observations, for spike counts."""
