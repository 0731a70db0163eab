"""The same training in each library. Each `train` returns its seconds and last epoch's loss."""
