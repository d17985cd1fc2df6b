"""Writers: a model or a run's examples for other tools, and a table of predictions."""
