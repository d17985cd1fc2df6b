"""A trained model, from a run, a folder or the Hub. No TensorFlow."""
