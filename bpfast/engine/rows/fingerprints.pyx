# A hash of each row, which is the same in every dtype, layout, precision and target.
#
# It is mix(sum of each value's term), where a zero has no term. Saved models hold these hashes,
# so the formula may never change.
#
# Needs: platform/sizes, platform/hashing, matmul/layout, rows/conversion, rows/gather

from libc.stdint cimport uint32_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy

from bpfast.engine.platform.simd cimport real
from bpfast.engine.rows.source cimport View


cdef inline uint32_t column_factor(Py_ssize_t column) noexcept nogil:
    return mix(<uint32_t>column + 1) | 1


cdef inline uint32_t value_term(real value, uint32_t factor) noexcept nogil:
    # From the bits of the value in float32, where denormals count as zero.
    cdef float single = <float>value
    cdef uint32_t bits
    memcpy(&bits, &single, sizeof(bits))
    bits &= -<uint32_t>(bits & 0x7f800000U != 0)
    bits = (bits ^ (bits >> 23)) * factor
    return bits ^ (bits >> 15)


cdef inline const real* piece_of(const View* view, const char* values, Py_ssize_t count,
                                 real* room) noexcept nogil:
    if is_native(view):
        return <const real*>values
    convert(view, values, count, room)
    return room


cdef bint add_terms_by_rows(View view, Span rows, uint32_t* sums) noexcept nogil:
    # Each of these returns whether the values are finite.
    cdef real[PIECE] room
    cdef uint32_t[PIECE] factors
    cdef Py_ssize_t first, row, at, count
    cdef const real* values
    cdef uint32_t total, infinite = 0
    for first from 0 <= first < view.width by PIECE:
        count = min(PIECE, view.width - first)
        for at in range(count):
            factors[at] = column_factor(first + at)
        for row in range(rows.begin, rows.end):
            values = piece_of(&view, view.values + row * view.row_bytes + first * view.column_bytes,
                              count, room)
            total = 0
            for at in range(count):
                total += value_term(values[at], factors[at])
                infinite |= values[at] - values[at] != 0
            sums[row] += total
    return not infinite


cdef bint add_terms_by_columns(View view, Span rows, uint32_t* sums) noexcept nogil:
    cdef real[PIECE] room
    cdef Py_ssize_t first, column, at, count
    cdef const real* values
    cdef uint32_t factor, infinite = 0
    view.row_bytes, view.column_bytes = view.column_bytes, view.row_bytes
    for first from rows.begin <= first < rows.end by PIECE:
        count = min(PIECE, rows.end - first)
        for column in range(view.width):
            values = piece_of(&view, view.values + column * view.row_bytes
                              + first * view.column_bytes, count, room)
            factor = column_factor(column)
            for at in range(count):
                sums[first + at] += value_term(values[at], factor)
                infinite |= values[at] - values[at] != 0
    return not infinite


cdef bint add_stored_terms(View view, Span rows, uint32_t* sums, real* zeros) noexcept nogil:
    # A row whose indices may repeat is first summed in `zeros`, a row that is left as it was.
    cdef real[PIECE] room
    cdef Py_ssize_t row, first, at, count
    cdef const real* values
    cdef bint ordered
    cdef Span stored
    cdef int column
    for row in range(rows.begin, rows.end):
        stored, ordered = stored_in(&view, Span(row, row + 1)), True
        for at in range(stored.begin + 1, stored.end):
            ordered &= column_at(&view, at - 1) < column_at(&view, at)
        for first from stored.begin <= first < stored.end by PIECE:
            count = min(PIECE, stored.end - first)
            values = piece_of(&view, view.values + first * view.column_bytes, count, room)
            for at in range(count):
                column = column_at(&view, first + at)
                if ordered:
                    sums[row] += value_term(values[at], column_factor(column))
                else:
                    zeros[column] += values[at]
        for at in range(stored.begin, stored.begin if ordered else stored.end):
            column = column_at(&view, at)
            sums[row] += value_term(zeros[column], column_factor(column))
            zeros[column] = 0
    return view_is_finite(view, rows)


cdef bint fingerprint_rows(View view, Span rows, uint32_t* hashes, real* zeros) noexcept nogil:
    # `hashes` starts as zeros. `zeros` is NULL for a dense source.
    cdef Py_ssize_t row
    cdef bint finite
    if zeros != NULL:
        finite = add_stored_terms(view, rows, hashes, zeros)
    elif llabs(view.column_bytes) > llabs(view.row_bytes):
        finite = add_terms_by_columns(view, rows, hashes)
    else:
        finite = add_terms_by_rows(view, rows, hashes)
    for row in range(rows.begin, rows.end):
        hashes[row] = mix(hashes[row])
    return finite
