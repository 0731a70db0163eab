# Layer normalisation, as PyTorch's LayerNorm.
#
# Rows go through in groups of LANES, whose sums are reduced together, each to a lane of its own.
#
# Needs: matmul/layout, matmul/dots, ops/node

from bpfast.engine.platform.simd cimport LANES, fma, load, real, splat, square_root, store, vec

cdef double NORM_EPSILON = 1e-5


cdef inline void row_statistics(const Rows* x, Py_ssize_t first, int count, real* means,
                                real* scales) noexcept nogil:
    # Each row's mean and 1 / sqrt(variance + epsilon). The variance is taken about the mean, so
    # that it keeps its digits however large that is.
    cdef vec[LANES] sums
    cdef Py_ssize_t column, last = padded(x.width) - LANES
    cdef const real* values
    cdef vec total, mean, miss
    cdef int i
    for i in range(LANES):
        sums[i] = splat(0)
    for i in range(count):
        values, total = row_of(x, first + i), splat(0)
        for column from 0 <= column <= last by LANES:
            total += load(values + column)
        sums[i] = total
    store(means, sum_each(sums) / splat(x.width))
    for i in range(count):
        values, mean = row_of(x, first + i), splat(means[i])
        miss = within(x.width, last, load(values + last) - mean, 0)
        total = miss * miss
        for column from 0 <= column < last by LANES:
            miss = load(values + column) - mean
            total = fma(miss, miss, total)
        sums[i] = total
    total = sum_each(sums) / splat(x.width)
    # A variance that overflows must give NaN, and not a scale of zero.
    store(scales, fma(total, splat(0), splat(1)) / square_root(total + splat(NORM_EPSILON)))


cdef void norm_forward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # z = (x - mean) * scale        y = gains * z + shifts        Saves z and the scale.
    cdef Rows x = frame.buffers[node.x], y = frame.buffers[node.y]
    cdef const real* gains = values_of(node, frame, 0)
    cdef const real* shifts = values_of(node, frame, 1)
    cdef bint saves = node.saved[0] != NONE
    cdef real[LANES] means, scales
    cdef Py_ssize_t first, row, column
    cdef real* saved = NULL
    cdef vec z, mean, scale
    for first from patch.rows.begin <= first < patch.rows.end by LANES:
        row_statistics(&x, first, lanes_left(patch.rows.end, first), means, scales)
        for row in range(first, min(first + LANES, patch.rows.end)):
            mean, scale = splat(means[row - first]), splat(scales[row - first])
            if saves:
                saved = row_of(&frame.buffers[node.saved[0]], row)
                store(row_of(&frame.buffers[node.saved[1]], row), scale)
            for column from 0 <= column < x.width by LANES:
                z = (load(row_of(&x, row) + column) - mean) * scale
                store(row_of(&y, row) + column, fma(load(gains + column), z, load(shifts + column)))
                if saves:
                    store(saved + column, z)


cdef inline void norm_rows_backward(const Node* node, const Frame* frame, Py_ssize_t first,
                                    int count, real* gain_sums, real* shift_sums) noexcept nogil:
    cdef Rows dy = frame.buffers[node.dy], dx = frame.buffers[node.dx]
    cdef Rows z = frame.buffers[node.saved[0]], scales = frame.buffers[node.saved[1]]
    cdef const real* gains = values_of(node, frame, 0)
    cdef vec[LANES] plain, weighted
    cdef real[LANES] plain_means, weighted_means
    cdef Py_ssize_t row, column
    cdef vec e, one, two, scale
    for column from 0 <= column < z.width by LANES:
        one, two = load(shift_sums + column), load(gain_sums + column)
        for row in range(first, first + count):
            e = load(row_of(&dy, row) + column)
            one, two = one + e, fma(e, load(row_of(&z, row) + column), two)
        store(shift_sums + column, one)
        store(gain_sums + column, two)
    for row in range(LANES):
        one = two = splat(0)
        if row < count:
            for column from 0 <= column < z.width by LANES:
                e = load(gains + column) * load(row_of(&dy, first + row) + column)
                one, two = one + e, fma(e, load(row_of(&z, first + row) + column), two)
        plain[row], weighted[row] = one, two
    store(plain_means, sum_each(plain) / splat(-z.width))
    store(weighted_means, sum_each(weighted) / splat(-z.width))
    for row in range(first, first + count):
        one, two = splat(plain_means[row - first]), splat(weighted_means[row - first])
        scale = load(row_of(&scales, row))
        for column from 0 <= column < z.width by LANES:
            e = fma(load(gains + column), load(row_of(&dy, row) + column), one)
            e = scale * fma(load(row_of(&z, row) + column), two, e)
            store(row_of(&dx, row) + column, within(z.width, column, e, 0))


cdef void norm_backward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # With e = gains * dy:        dx = scale * (e - mean(e) - z * mean(e * z))
    # The descent of the gains is the sum of dy * z over the rows, and that of the shifts of dy.
    cdef Py_ssize_t shard, first
    cdef real* gain_sums
    cdef real* shift_sums
    cdef Span rows
    for shard in range(frame.shards.begin, frame.shards.end):
        rows = shard_rows(frame, shard)
        gain_sums = cleared_sums(node, frame, 0, shard)
        shift_sums = cleared_sums(node, frame, 1, shard)
        for first from rows.begin <= first < rows.end by LANES:
            norm_rows_backward(node, frame, first, lanes_left(rows.end, first), gain_sums,
                               shift_sums)
