"""The training loop, with the augmentation, losses and initial weights that go into it."""
