"""NumPy's legacy shuffle, draw for draw, in a third of its time; and a way to undo draws."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport UINT32_MAX, uint32_t
from numpy.random cimport bitgen_t

from numpy.random import MT19937

cnp.import_array()


cdef struct TwisterState:
    # As NumPy lays it out. Its `get_state` takes longer than a small `partial_fit`.
    uint32_t[624] key
    int position


cdef bitgen_t* generator_of(bit_generator) except NULL:
    return <bitgen_t*>PyCapsule_GetPointer(bit_generator.capsule, "BitGenerator")


@cython.final
@cython.auto_pickle(False)
cdef class Rewind:
    """Calling it puts a `RandomState`'s generator back to where it is now."""

    cdef object bit_generator, state
    cdef TwisterState twister

    def __cinit__(self, random_state):
        self.bit_generator = random_state._bit_generator
        if type(self.bit_generator) is MT19937:
            self.twister = (<TwisterState*>generator_of(self.bit_generator).state)[0]
        else:
            self.state = self.bit_generator.state

    def __call__(self):
        with self.bit_generator.lock:
            if self.state is None:
                (<TwisterState*>generator_of(self.bit_generator).state)[0] = self.twister
            else:
                self.bit_generator.state = self.state


def shuffle(random_state, cnp.ndarray order not None):
    """Do what `random_state.shuffle(order)` does, to a vector of row numbers."""
    cdef Py_ssize_t rows = cnp.PyArray_SIZE(order)
    cdef Py_ssize_t* numbers = <Py_ssize_t*>cnp.PyArray_DATA(order)
    bit_generator = random_state._bit_generator
    cdef bitgen_t* generator = generator_of(bit_generator)
    if rows > UINT32_MAX or not (cnp.PyArray_ISCARRAY(order)
                                 and cnp.PyArray_TYPE(order) == cnp.NPY_INTP):
        random_state.shuffle(order)
    elif rows > 1:
        # The GIL is kept, since a fork by another thread would leave the lock held for good.
        with bit_generator.lock:
            fisher_yates(generator, numbers, rows - 1)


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
