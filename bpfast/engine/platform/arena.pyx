# Pieces of one allocation.
#
# Needs: platform/sizes

from libc.stdint cimport uintptr_t
from libc.string cimport memset

from bpfast.engine.platform.simd cimport real

cdef bint poisons = False


cdef struct Arena:
    # Hands out pieces of one allocation. With no memory yet, it only counts.
    char* memory
    size_t used


cdef inline Py_ssize_t round_up(Py_ssize_t count, Py_ssize_t unit) noexcept nogil:
    return (count + unit - 1) // unit * unit


cdef inline void* take(Arena* arena, size_t count, size_t item_size) noexcept nogil:
    # The spare line keeps arrays of a round size from sharing their cache sets.
    cdef void* piece = arena.memory + arena.used if arena.memory != NULL else NULL
    arena.used += (count * item_size + 2 * CACHE_LINE - 1) & -CACHE_LINE
    return piece


cdef void* take_zeros(Arena* arena, size_t count, size_t item_size) noexcept nogil:
    cdef void* piece = take(arena, count, item_size)
    return memset(piece, 0, count * item_size) if piece != NULL else NULL


cdef Arena arena_in(char* memory, size_t size) noexcept nogil:
    # `memory` has a cache line more than the size, to be aligned within.
    if poisons:
        memset(memory, 0xff, size + CACHE_LINE)
    return Arena(memory + (-<uintptr_t>memory & (CACHE_LINE - 1)), 0)


cdef inline real* take_reals(Arena* arena, size_t count) noexcept nogil:
    return <real*>take(arena, count, sizeof(real))


cdef real* take_zero_reals(Arena* arena, size_t count) noexcept nogil:
    return <real*>take_zeros(arena, count, sizeof(real))
