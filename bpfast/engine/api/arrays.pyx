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
    cdef int last = entry.is_matrix
    return (cnp.PyArray_Check(array) and cnp.PyArray_ISCARRAY_RO(array)
            and cnp.PyArray_TYPE(array) == TYPE_NUMBER and cnp.PyArray_NDIM(array) == last + 1
            and cnp.PyArray_DIM(array, last) == entry.width
            and (not entry.is_matrix or cnp.PyArray_DIM(array, 0) == entry.height))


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
    cdef cnp.npy_intp[2] shape
    cdef const Entry* entry
    cdef int at
    for at in range(program.parameter_count):
        entry = &program.entries[at]
        shape[0], shape[1] = entry.height if entry.is_matrix else entry.width, entry.width
        arrays.append(cnp.PyArray_EMPTY(1 + entry.is_matrix, shape, TYPE_NUMBER, 0))
    return arrays
