# The user's parameter arrays. These checks run no Python code, and take a few nanoseconds.
#
# Needs: schedule/program

cimport numpy as cnp

from bpfast.engine.platform.simd cimport real

import numpy as np

cnp.import_array()
DTYPE = np.dtype(np.float32 if sizeof(real) == 4 else np.float64)
cdef int TYPE_NUMBER = DTYPE.num


cdef inline bint fits(array, const Entry* entry) noexcept:
    cdef int axis
    if not (cnp.PyArray_Check(array) and cnp.PyArray_ISCARRAY_RO(array)
            and cnp.PyArray_TYPE(array) == TYPE_NUMBER
            and cnp.PyArray_NDIM(array) == entry.dimensions):
        return False
    for axis in range(entry.dimensions):
        if cnp.PyArray_DIM(array, axis) != entry.shape[axis]:
            return False
    return True


cdef inline real* values_in(list arrays, int at) noexcept:
    return <real*>cnp.PyArray_DATA(arrays[at])


cdef int check_arrays(const Program* program, graph, list arrays, bint writes) except -1:
    cdef int at
    if arrays is None or len(arrays) != program.parameter_count:
        raise ValueError(f"There must be a list of {program.parameter_count} parameter arrays.")
    for at in range(program.parameter_count):
        if not fits(arrays[at], &program.entries[at]):
            raise ValueError(f"{graph.parameters[at].name} must be a C-contiguous {DTYPE} array of "
                             f"shape {graph.parameters[at].shape}.")
        if writes and not cnp.PyArray_ISWRITEABLE(arrays[at]):
            raise ValueError(f"{graph.parameters[at].name} is read-only, but must be writable.")
    return 0


cdef list new_arrays(const Program* program):
    cdef list arrays = []
    cdef const Entry* entry
    cdef int at
    for at in range(program.parameter_count):
        entry = &program.entries[at]
        arrays.append(
            cnp.PyArray_EMPTY(entry.dimensions, <cnp.npy_intp*>entry.shape, TYPE_NUMBER, 0))
    return arrays
