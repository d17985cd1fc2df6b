"""Ids as batches: the token store with its pairs and masks, and a task's sequences. NumPy only."""
