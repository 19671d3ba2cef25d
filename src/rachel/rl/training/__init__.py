"""The training loop, model selection and callbacks."""
