"""Dense network kernels: forward and backward passes, losses and optimizers."""
