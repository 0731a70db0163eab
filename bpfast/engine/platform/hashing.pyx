# The one hash, behind random draws and rows' fingerprints.

from libc.stdint cimport uint32_t


cdef inline uint32_t mix(uint32_t x) noexcept nogil:
    # A bijection in which every bit of x reaches every bit of the result.
    x = (x ^ (x >> 16)) * 0x7feb352dU
    x = (x ^ (x >> 15)) * 0x846ca68bU
    return x ^ (x >> 16)
