"""The one training loop, and the augmentation, losses and weights that go into it."""
