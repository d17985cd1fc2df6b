"""The HTML report: a run's history in, one page out. No TensorFlow."""
