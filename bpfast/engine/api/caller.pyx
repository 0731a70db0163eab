# The functions behind bpfast/__init__.pxd: a workspace driven by a compiled caller.
#
# Needs: matmul/layout, rows/conversion, rows/gather, ops/node, schedule/passes, schedule/training,
#     schedule/worker, schedule/epoch, api/workspace

cimport cython
from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport isfinite
from libc.stdint cimport int64_t
from libc.string cimport memset

from bpfast cimport BAD_ROWS, OK, OVERFLOW, UNAVAILABLE, Model, Status
from bpfast.engine.platform.simd cimport atomic_swap, relax
from bpfast.engine.rows.source cimport DENSE, FLOAT32, FLOAT64, View
from bpfast.engine.platform.team cimport Member, run_alone


cdef struct Call:
    Training* training
    int64_t taken            # by a caller, or for good once closed
    char* outputs
    int item_size
    bint step_overflowed     # at any time
    bint outputs_overflowed  # in the latest call


cdef View plain_view(const void* values, Py_ssize_t rows, Py_ssize_t width,
                     int item_size) noexcept nogil:
    cdef View view
    memset(&view, 0, sizeof(view))
    view.form, view.element = DENSE, FLOAT32 if item_size == 4 else FLOAT64
    view.values, view.height, view.width = <const char*>values, rows, width
    view.item_size = item_size
    view.row_bytes, view.column_bytes = width * item_size, item_size
    return view


cdef void predict_in_place(void* task, Member* me) noexcept nogil:
    cdef Call* call = <Call*>task
    cdef Training* t = call.training
    cdef Worker* w = t.workers[0]
    cdef const Rows* y = &w.frame.buffers[t.program.nodes[t.program.node_count - 1].y]
    cdef Py_ssize_t first, row, column, rows, at
    cdef bint rounds = w.frame.scratch.rounds
    cdef Block block
    for first from 0 <= first < t.x.height by t.capacity:
        rows = min(t.capacity, t.x.height - first)
        block = Block(Span(first, first + rows), Selection(NULL, first, t.x.height), rows)
        load_inputs(t, w, &block, 0, me)
        # As in any other prediction, nothing is random and nothing is rounded to bfloat16.
        w.frame.random, w.frame.scratch.rounds = Randomness(0, 0, 0, 0), False
        forward(t.program.nodes, Span(0, t.program.node_count), &w.frame, w.forward, me)
        w.frame.scratch.rounds = rounds
        for row in range(rows):
            for column in range(y.width):
                at = (first + row) * y.width + column
                if call.item_size == 4:
                    (<float*>call.outputs)[at] = row_of(y, row)[column]
                else:
                    (<double*>call.outputs)[at] = row_of(y, row)[column]


cdef Status lent_predict(void* state, const void* x, Py_ssize_t rows, void* y,
                         int item_size) noexcept nogil:
    cdef Call* call = <Call*>state
    cdef Training* t = call.training
    cdef View inputs = plain_view(x, rows, t.program.inputs, item_size)
    if rows < 1 or not view_is_finite(inputs, Span(0, rows)):
        return BAD_ROWS
    if atomic_swap(&call.taken, 1):
        return UNAVAILABLE
    t.x, call.outputs, call.item_size = inputs, <char*>y, item_size
    run_alone(predict_in_place, call)
    cdef bint finite = view_is_finite(plain_view(y, rows, t.program.outputs, item_size),
                                      Span(0, rows))
    call.outputs_overflowed = not finite
    atomic_swap(&call.taken, 0)
    return OK if finite else OVERFLOW


cdef Status lent_train_step(void* state, const void* x, const void* targets, Py_ssize_t rows,
                            double* loss, int item_size) noexcept nogil:
    cdef Call* call = <Call*>state
    cdef Training* t = call.training
    cdef View inputs = plain_view(x, rows, t.program.inputs, item_size)
    cdef View target_rows = plain_view(targets, rows, t.program.outputs, item_size)
    if not (1 <= rows <= t.batch_size and view_is_finite(inputs, Span(0, rows))
            and view_is_finite(target_rows, Span(0, rows))):
        return BAD_ROWS
    if atomic_swap(&call.taken, 1):
        return UNAVAILABLE
    t.x, t.t, t.row_count, t.pause_at = inputs, target_rows, rows, rows
    begin_epoch(t)
    run_alone(train, t)
    t.cursor = t.reached
    cdef double result = epoch_loss(t)
    call.step_overflowed |= not isfinite(result)
    call.outputs_overflowed = False
    atomic_swap(&call.taken, 0)
    if loss != NULL:
        loss[0] = result
    return OK if isfinite(result) else OVERFLOW


@cython.final
@cython.auto_pickle(False)
cdef class Caller:
    """Lends a configured workspace, bound to dense rows with no weights, until `close`."""

    cdef Workspace workspace
    cdef Call call
    cdef Model model
    cdef bint closed

    def __cinit__(self, Workspace workspace not None):
        cdef Training* t = &workspace.t
        if workspace.data is None or not workspace.configured or workspace.plan.sparse:
            raise ValueError("The workspace needs dense rows and settings first.")
        workspace.unbind()
        workspace.reset_row_weights()
        workspace.busy = True
        t.order, t.sample_weight, t.self_taught = NULL, NULL, False
        self.workspace, self.call.training = workspace, t
        self.model = Model(t.program.inputs, t.program.outputs, t.batch_size, &self.call,
                           lent_predict, lent_train_step)

    @property
    def capsule(self):
        return PyCapsule_New(&self.model, "bpfast.Model.1", NULL)

    @property
    def overflowed(self):
        """Whether any `train_step`, or the latest call, has returned OVERFLOW."""
        return self.call.step_overflowed or self.call.outputs_overflowed

    def close(self):
        """Wait for a call in progress, and refuse all later ones."""
        if not self.closed:
            self.closed = True
            with nogil:
                while atomic_swap(&self.call.taken, 1):
                    relax()
            self.workspace.busy = False
