"""The model: its operations, its named parameters, their starting values, and prediction."""
