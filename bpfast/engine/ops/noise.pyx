# Gaussian noise. It passes its error signals on as they are, so it has no backward pass.
#
# Needs: platform/elementary, matmul/layout, ops/node, ops/dropout

from libc.math cimport M_PI
from libc.stdint cimport uint32_t

from bpfast.engine.platform.simd cimport LANES, fma, load, splat, square_root, store, vec

cdef enum:
    # Dropout's streams count up from 1.
    RADIUS_STREAM = 0
    ANGLE_STREAM = -1


cdef inline vec normal_draws(uint32_t radius_key, uint32_t angle_key,
                             Py_ssize_t column) noexcept nogil:
    # Box and Muller's transform. Half a turn of the sine takes each value as often as a whole one.
    cdef vec unit = splat(1.0 / (1 << DRAW_BITS))
    cdef vec u = (draws(radius_key, column) + splat(1)) * unit
    cdef vec v = (draws(angle_key, column) - splat(1 << (DRAW_BITS - 1)) + splat(0.5)) * unit
    return square_root(splat(-2) * log(u)) * sine(splat(M_PI) * v)


cdef void noise_forward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # y = x + noise * z
    cdef Rows x = frame.buffers[node.x], y = frame.buffers[node.y]
    cdef Randomness random = frame.random
    cdef Py_ssize_t row, column
    cdef uint32_t radius_key, angle_key
    cdef vec v
    for row in range(patch.rows.begin, patch.rows.end):
        radius_key = row_key(&random, RADIUS_STREAM, row)
        angle_key = row_key(&random, ANGLE_STREAM, row)
        for column from patch.columns.begin <= column < patch.columns.end by LANES:
            v = load(row_of(&x, row) + column)
            if random.noise != 0:
                v = fma(splat(random.noise), normal_draws(radius_key, angle_key, column), v)
            store(row_of(&y, row) + column, within(y.width, column, v, 0))
