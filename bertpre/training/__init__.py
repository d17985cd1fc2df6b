"""The one training loop, with its step, optimizers, schedules, callbacks and checkpoints."""
