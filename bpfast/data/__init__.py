"""Users' data: arrays, targets, labels and tables."""
