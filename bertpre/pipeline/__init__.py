"""The stages of a run, each skipped if it is up to date. Start at `pretraining.pretrain`."""
