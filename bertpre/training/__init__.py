"""The one trainer, with its step, optimizers, schedules, callbacks and devices."""
