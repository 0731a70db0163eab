"""Objectives, solvers, the trainer that runs them on the engine, and the one fit loop."""
