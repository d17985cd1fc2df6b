"""Data as batches: the token store with its pairs and masks, and labelled tables. NumPy only."""
