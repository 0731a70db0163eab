# The sparsity term: weight * sum(KL(target || mean)), over the column means of a batch.
#
# The operation passes x on. Its error signals need the means of the whole batch, so a pass that
# measures them comes first.
#
# Needs: platform/sizes, matmul/layout, matmul/descent, ops/node

from libc.math cimport log as scalar_log
from libc.string cimport memset

from bpfast.engine.platform.simd cimport LANES, load, real, store

# A mean stays this far from 0 and 1, so that the term stays finite.
cdef double LEAST_MEAN = 1e-10


cdef struct Sparsity:
    double target
    double weight
    bint means_given
    Py_ssize_t units
    Py_ssize_t shards
    double* sums             # (shards, units)
    double* means
    real* penalty            # the node's saved row: the term's part of each unit's error signal


cdef void measure_units(const Sparsity* s, const Node* node, const Frame* frame) noexcept nogil:
    # Adds this thread's rows of a block to the sums.
    cdef const Rows* x = &frame.buffers[node.x]
    cdef real* totals = frame.scratch.panel
    cdef Py_ssize_t shard, first, unit, count
    cdef Span rows
    for shard in range(frame.shards.begin, frame.shards.end):
        rows = shard_rows(frame, shard)
        for first from 0 <= first < s.units by PANEL:
            count = min(PANEL, s.units - first)
            sum_rows(row_of(x, rows.begin) + first, x.stride, rows.end - rows.begin, count, totals)
            for unit in range(count):
                s.sums[shard * s.units + first + unit] += totals[unit]


cdef void take_means(const Sparsity* s, Py_ssize_t rows) noexcept nogil:
    # Leaves zeros in the sums.
    cdef Py_ssize_t unit, shard
    for unit in range(s.units):
        s.means[unit] = 0
        for shard in range(s.shards):
            s.means[unit] += s.sums[shard * s.units + unit] / rows
    memset(s.sums, 0, s.shards * s.units * sizeof(double))


cdef double set_penalty(const Sparsity* s, double rows) noexcept nogil:
    # penalty = -weight / rows * dKL/dmean. Returns the term, times the rows.
    cdef double mean, total = 0, target = s.target
    cdef Py_ssize_t unit
    for unit in range(s.units):
        mean = min(max(s.means[unit], LEAST_MEAN), 1 - LEAST_MEAN)
        s.penalty[unit] = s.weight / rows * (target / mean - (1 - target) / (1 - mean))
        total += (target * scalar_log(target / mean)
                  + (1 - target) * scalar_log((1 - target) / (1 - mean)))
    return rows * s.weight * total


cdef void sparsity_backward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # dx = dy + penalty
    cdef Rows dy = frame.buffers[node.dy], dx = frame.buffers[node.dx]
    cdef const real* penalty = frame.buffers[node.saved[0]].data
    cdef Py_ssize_t row, column
    for row in range(patch.rows.begin, patch.rows.end):
        for column from patch.columns.begin <= column < patch.columns.end by LANES:
            store(row_of(&dx, row) + column,
                  load(row_of(&dy, row) + column) + load(penalty + column))
