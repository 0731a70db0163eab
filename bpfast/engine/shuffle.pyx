"""NumPy's legacy shuffle, draw for draw, in a third of its time."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport UINT32_MAX, uint32_t
from numpy.random cimport bitgen_t


@cython.auto_pickle(False)
cdef class Shuffler:
    """Calling it does what `random_state.shuffle(order)` does."""

    cdef object random_state, lock
    cdef bitgen_t* generator
    cdef Py_ssize_t[::1] order

    def __cinit__(self, random_state, Py_ssize_t[::1] order not None):
        bit_generator = random_state._bit_generator
        self.generator = <bitgen_t*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")
        self.random_state, self.lock, self.order = random_state, bit_generator.lock, order

    def __call__(self):
        if self.order.shape[0] > UINT32_MAX:
            self.random_state.shuffle(self.order.base)
        elif self.order.shape[0] > 1:
            with self.lock, nogil:
                fisher_yates(self.generator, &self.order[0], self.order.shape[0] - 1)


cdef void fisher_yates(bitgen_t* generator, Py_ssize_t* order, uint32_t last) noexcept nogil:
    # A masked draw above `last` is rejected. It swaps `last` with itself, which spares a
    # branch that no processor can predict.
    cdef uint32_t draw, other, mask = UINT32_MAX
    cdef volatile Py_ssize_t* place
    cdef size_t at
    # Other cores have read the order. Writing to it in sequence takes it back from their
    # caches many times faster than the scattered swaps would.
    for at in range(0, last, 8):
        place = order + at
        place[0] = place[0]
    while last > 0:
        while mask >> 1 >= last:
            mask >>= 1
        draw = generator.next_uint32(generator.state) & mask
        other = min(draw, last)
        order[last], order[other] = order[other], order[last]
        last -= draw <= last
