# What every operation is given: its node in the program, and one thread's frame.
#
# Contract. A forward pass reads x and writes y, and a backward pass reads dy = -dE/dy and writes
# dx = -dE/dx, on the patch that it is given. y may be x, and dx may be dy. Each leaves zeros in
# its rows' padding. A value may not depend on the patch that it falls in.
#
# Needs: platform/sizes, matmul/layout, matmul/operands

from libc.stdint cimport uint32_t
from libc.string cimport memset

from bpfast.engine.platform.simd cimport real

cdef enum:
    NONE = -1                # in place of a buffer's number


cdef enum Split:
    # The patches that an operation can take.
    BY_ELEMENTS              # any
    BY_ROWS                  # whole rows, in whole shards
    BY_UNITS                 # any that is cut as its first parameter's panels are


cdef struct Randomness:
    double dropout           # both are 0 in prediction
    double noise
    uint32_t key             # a hash of the seed and the step
    Py_ssize_t first_row     # the block's place in its batch


cdef struct Frame:
    Rows* buffers
    Weights* parameters
    Scratch scratch
    Randomness random
    Span shards              # this thread's. Shard i is the rows from edges[i] to edges[i + 1]
    Py_ssize_t[MOST_SHARDS + 1] edges


ctypedef void (*Pass)(const Node* node, const Frame* frame, Patch patch) noexcept nogil


cdef struct Node:
    Pass forward             # either is NULL where there is nothing to do
    Pass backward
    Split split
    int[3] parameters        # places in frame.parameters
    int x                    # places in frame.buffers
    int other                # a second input
    int y
    int dx
    int dy
    int carried              # what dx starts from: another reader's error signals, or a penalty
    int[2] saved             # for the backward pass
    int[3] sums              # each parameter's descent over each shard
    int function             # an activation's,
    int dropout              # and the number of the dropout that follows it, or 0
    bint rectifies           # a product ends with the ReLU above it,
    bint gates               # and its backward pass with the slope of the ReLU below it


cdef inline real* values_of(const Node* node, const Frame* frame, int parameter) noexcept nogil:
    return frame.parameters[node.parameters[parameter]].panels.data


cdef inline real* cleared_sums(const Node* node, const Frame* frame, int parameter,
                               Py_ssize_t shard) noexcept nogil:
    cdef const Rows* sums = &frame.buffers[node.sums[parameter]]
    return <real*>memset(row_of(sums, shard), 0, padded(sums.width) * sizeof(real))


cdef inline Span shard_rows(const Frame* frame, Py_ssize_t shard) noexcept nogil:
    return Span(frame.edges[shard], frame.edges[shard + 1])
