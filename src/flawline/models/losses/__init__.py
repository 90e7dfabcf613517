"""Target assignment and loss functions, which each head calls from its `compute_loss`."""
