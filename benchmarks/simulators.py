"""Standard test functions for surrogate models, each on its usual ranges."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import cos, exp, log, pi, sin, sqrt

from bpfast.data.arrays import Array


class Simulator(NamedTuple):
    function: Callable[..., Array]  # of one column for each range
    ranges: list[tuple[float, float]]

    def sample(self, rows: int, seed: int) -> tuple[Array, Array]:
        """Uniform inputs, scaled to [-1, 1], and their outputs as one standardised column."""
        X = np.random.default_rng(seed).uniform(-1, 1, (rows, len(self.ranges)))
        low, high = np.transpose(self.ranges)
        y = self.function(*(low + (X + 1) / 2 * (high - low)).T)
        return X, ((y - y.mean()) / y.std())[:, None]


def borehole(*columns: Array) -> Array:
    well, reach, upper_flow, upper_head, lower_flow, lower_head, length, conductivity = columns
    ratio = log(reach / well)
    drag = 1 + 2 * length * upper_flow / (ratio * well**2 * conductivity) + upper_flow / lower_flow
    return 2 * pi * upper_flow * (upper_head - lower_head) / (ratio * drag)


def ishigami(a: Array, b: Array, c: Array) -> Array:
    return sin(a) + 7 * sin(b) ** 2 + 0.1 * c**4 * sin(a)


def otl_circuit(b1: Array, b2: Array, f: Array, c1: Array, c2: Array, gain: Array) -> Array:
    base, load = 12 * b2 / (b1 + b2), gain * (c2 + 9)
    return ((base + 0.74) * load + 11.35 * f + 0.74 * f * load / c1) / (load + f)


def piston(*columns: Array) -> Array:
    mass, area, start, spring, pressure, ambient, gas = columns
    force = pressure * area + 19.62 * mass - spring * start / area
    energy = pressure * start * ambient / gas
    volume = area / (2 * spring) * (sqrt(force**2 + 4 * spring * energy) - force)
    return 2 * pi * sqrt(mass / (spring + area**2 * energy / volume**2))


def wing_weight(*columns: Array) -> Array:
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint = columns
    swept = cos(np.radians(sweep))
    shape = (aspect / swept**2) ** 0.6 * taper**0.04 * (100 * thickness / swept) ** -0.3
    loading = fuel**0.0035 * pressure**0.006 * (load * gross) ** 0.49
    return 0.036 * area**0.758 * shape * loading + area * paint


def robot_arm(*columns: Array) -> Array:
    angles, lengths = np.cumsum(columns[:4], axis=0), np.array(columns[4:])
    return abs((lengths * exp(1j * angles)).sum(axis=0))


def friedman(a: Array, b: Array, c: Array, d: Array, e: Array) -> Array:
    return 10 * sin(pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def hartmann(*columns: Array) -> Array:
    widths = np.array([[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]])
    centres = 1e-4 * np.array(
        [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]
    )
    distances = (widths * (np.transpose(columns)[:, None] - centres) ** 2).sum(axis=2)
    return -(exp(-distances) * [1, 1.2, 3, 3.2]).sum(axis=1)


def branin(a: Array, b: Array) -> Array:
    valley = b - 5.1 * (a / (2 * pi)) ** 2 + 5 * a / pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * pi)) * cos(a) + 10


def cantilever(modulus: Array, across: Array, down: Array, width: Array, depth: Array) -> Array:
    return 4e6 / (modulus * width * depth) * np.hypot(down / depth**2, across / width**2)


# fmt: off
SIMULATORS = {
    "borehole": Simulator(borehole, [
        (0.05, 0.15), (100, 50_000), (63_070, 115_600), (990, 1110),
        (63.1, 116), (700, 820), (1120, 1680), (9855, 12_045),
    ]),
    "Ishigami": Simulator(ishigami, [(-pi, pi)] * 3),
    "OTL circuit": Simulator(otl_circuit, [
        (50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300),
    ]),
    "piston": Simulator(piston, [
        (30, 60), (0.005, 0.02), (0.002, 0.01), (1000, 5000), (9e4, 11e4), (290, 296), (340, 360),
    ]),
    "wing weight": Simulator(wing_weight, [
        (150, 200), (220, 300), (6, 10), (-10, 10), (16, 45),
        (0.5, 1), (0.08, 0.18), (2.5, 6), (1700, 2500), (0.025, 0.08),
    ]),
    "robot arm": Simulator(robot_arm, [(0, 2 * pi)] * 4 + [(0, 1)] * 4),
    "Friedman": Simulator(friedman, [(0, 1)] * 5),
    "Hartmann 3": Simulator(hartmann, [(0, 1)] * 3),
    "Branin": Simulator(branin, [(-5, 10), (0, 15)]),
    "cantilever": Simulator(cantilever, [(2.5e7, 3.3e7), (300, 700), (800, 1200), (2, 4), (2, 4)]),
}
# fmt: on
