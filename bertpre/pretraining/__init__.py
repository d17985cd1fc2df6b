"""Pretraining, from scratch or from a trained model. Start at `run.pretrain`."""
