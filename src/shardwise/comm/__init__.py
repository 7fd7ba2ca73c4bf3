"""Device meshes, transports, and the differentiable execution of plans."""
