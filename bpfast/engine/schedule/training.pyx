# The state of training: what the threads have in common, and what each keeps to itself.
#
# Needs: matmul/layout, matmul/orthogonal, rows/gather, ops/node, ops/sparsity, losses, solvers,
#     schedule/program, schedule/passes, schedule/replicas, schedule/update

from libc.stdint cimport int64_t, uint32_t

from bpfast.engine.platform.simd cimport real
from bpfast.engine.rows.source cimport View


cdef enum Goal:
    # How far a step goes.
    LOSS, SIGNALS, GRADIENT, UPDATE


cdef dict GOALS = {
    "loss": LOSS, "signals": SIGNALS, "gradient": GRADIENT, "backward": GRADIENT, "update": UPDATE
}


cdef struct Settings:
    # As in bpfast.engine.Objective and bpfast.engine.Update.
    Loss loss
    bint averaged
    double mean_weight
    double error_factor
    double weight_decay
    double alpha
    double dropout
    double noise
    uint32_t seed
    Step step
    Schedule schedule
    double clip_norm


cdef struct Cursor:
    Py_ssize_t row           # the next place in the order
    int64_t steps            # updates made so far
    int threads              # the size of the team whose replicas hold the present weights
    int moments              # the present set
    bint has_mean            # whether the running mean has started


cdef struct Block:
    Span batch
    Selection selection
    Py_ssize_t rows


cdef struct Worker:
    Frame frame              # it knows the block's height, and where this thread's rows lie
    Part* forward            # for each node. The last node's is the part of the loss
    Part* backward
    Share* shares            # for each parameter
    real** rooms             # for each buffer, memory for rows that no other thread reads
    bint* is_common          # for each buffer, whether another thread reads them
    bint ends_shared         # whether the backward pass does
    Replicas replicas
    Rows targets
    real* row_weights
    real* band_room          # for Muon
    Py_ssize_t shard_count
    Py_ssize_t[2] shard_edges    # takes a buffer with a row for each shard as one shard
    Span rows
    Span gathered            # its own rows of X or, where that spares an exchange, all
    int threads              # the size of the team for which the work was divided


cdef struct Training:
    Program program
    Goal goal
    bint keeps_signals
    Py_ssize_t batch_size
    Py_ssize_t capacity      # the most rows in a block
    Rows* buffers
    Parameter* parameters
    Worker** workers
    Rows sparse_columns      # the transpose of a sparse block of X, or of its scaled levels
    double* losses           # for each shard
    Rows output_weights
    Sparsity sparsity
    Rows* kept               # for each buffer, the rows that measuring left, or none
    Py_ssize_t kept_rows
    double divergence        # the sparsity terms so far, each times its batch's rows

    View x
    View t
    bint self_taught         # the targets are the inputs
    const double* sample_weight
    const Py_ssize_t* order
    Py_ssize_t row_count
    Py_ssize_t copies        # of each row of X, one after another
    Settings settings

    Cursor cursor
    Cursor reached
    int committed            # the set of moments that no step may write, or NONE
    bint mid_batch           # the parameters hold the descent of a batch's earlier blocks
    Py_ssize_t pause_at      # a call ends with the block that reaches this place


cdef inline Block block_at(const Training* t, Span batch, Py_ssize_t row) noexcept nogil:
    # A batch too large for the caches goes through in near-equal blocks of rows.
    cdef Py_ssize_t rows = batch.end - batch.begin, blocks
    if rows > t.capacity:
        blocks = (rows + t.capacity - 1) // t.capacity
        rows = min((rows + blocks - 1) // blocks, batch.end - row)
    return Block(batch, Selection(t.order, row, t.row_count), rows)


cdef inline Py_ssize_t place_in_batch(const Block* block) noexcept nogil:
    return block.selection.first - block.batch.begin
