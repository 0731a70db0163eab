# Random draws, and dropout's mask, which the activation applies in both of its passes.
#
# A draw is a hash of the seed, the step, a stream, the row and the column. So it is never stored,
# and any thread can repeat it.
#
# Needs: platform/hashing, ops/node

from libc.stdint cimport uint32_t

from bpfast.engine.platform.simd cimport LANES, load, real, splat, vec, where_greater

cdef enum:
    DRAW_BITS = 24


cdef inline uint32_t row_key(const Randomness* random, int stream, Py_ssize_t row) noexcept nogil:
    return mix(mix(random.key + stream) + <uint32_t>(random.first_row + row))


cdef inline vec draws(uint32_t key, Py_ssize_t column) noexcept nogil:
    # Whole numbers of DRAW_BITS bits.
    cdef real[LANES] values
    cdef int lane
    for lane in range(LANES):
        values[lane] = <int>(mix(key + <uint32_t>(column + lane) * 0x9e3779b9U) >> (32 - DRAW_BITS))
    return load(values)


cdef inline vec dropout_factors(real keep, uint32_t key, Py_ssize_t column) noexcept nogil:
    # mask / keep
    return where_greater(splat(keep * (1 << DRAW_BITS)), draws(key, column), splat(1 / keep),
                         splat(0))
