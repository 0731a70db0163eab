# The functions behind bpfast/__init__.pxd: a workspace driven by a compiled caller.

cimport cython
from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport isfinite
from libc.stdint cimport int64_t
from libc.string cimport memset

from bpfast cimport BAD_ROWS, OK, OVERFLOW, UNAVAILABLE, Model, Status
from bpfast.engine.simd cimport atomic_swap, relax
from bpfast.engine.source cimport DENSE, FLOAT32, FLOAT64, Table
from bpfast.engine.team cimport Member, run_alone


cdef struct Call:
    Training* training
    int64_t taken            # by a caller, or for good once closed
    char* outputs
    int item_size


cdef Table plain_table(const void* values, Py_ssize_t rows, Py_ssize_t width,
                       int item_size) noexcept nogil:
    cdef Table table
    memset(&table, 0, sizeof(table))
    table.form, table.element = DENSE, FLOAT32 if item_size == 4 else FLOAT64
    table.values, table.height, table.width = <const char*>values, rows, width
    table.item_size = item_size
    table.row_bytes, table.column_bytes = width * item_size, item_size
    return table


cdef void predict_in_place(void* task, Member* me) noexcept nogil:
    cdef Call* call = <Call*>task
    cdef Training* t = call.training
    cdef Desk* desk = t.desks[0]
    cdef const Rows* y = &t.layers[t.depth].y
    cdef Py_ssize_t first, row, column, rows, at
    cdef int number
    for first from 0 <= first < t.x.height by t.capacity:
        rows = min(t.capacity, t.x.height - first)
        assign(t, desk, rows, me)
        gather(&t.x, Selection(NULL, first, t.x.height), desk.rows, t.layers[0].y)
        for number in range(1, t.depth + 1):
            forward(&desk.layers[number], t.layers[number].activation, NULL,
                    desk.duties[number].forward, &desk.scratch)
        for row in range(rows):
            for column in range(y.width):
                at = (first + row) * y.width + column
                if call.item_size == 4:
                    (<float*>call.outputs)[at] = row_of(y, row)[column]
                else:
                    (<double*>call.outputs)[at] = row_of(y, row)[column]


cdef Status embedded_predict(void* state, const void* x, Py_ssize_t rows, void* y,
                             int item_size) noexcept nogil:
    cdef Call* call = <Call*>state
    cdef Training* t = call.training
    cdef Table inputs = plain_table(x, rows, t.layers[0].y.width, item_size)
    if rows < 1 or not table_is_finite(inputs, Span(0, rows)):
        return BAD_ROWS
    if atomic_swap(&call.taken, 1):
        return UNAVAILABLE
    t.x, call.outputs, call.item_size = inputs, <char*>y, item_size
    run_alone(predict_in_place, call)
    atomic_swap(&call.taken, 0)
    return OK if table_is_finite(plain_table(y, rows, t.layers[t.depth].y.width, item_size),
                                 Span(0, rows)) else OVERFLOW


cdef Status embedded_train_step(void* state, const void* x, const void* targets, Py_ssize_t rows,
                                double* loss, int item_size) noexcept nogil:
    cdef Call* call = <Call*>state
    cdef Training* t = call.training
    cdef Table inputs = plain_table(x, rows, t.layers[0].y.width, item_size)
    cdef Table wanted = plain_table(targets, rows, t.layers[t.depth].y.width, item_size)
    if not (1 <= rows <= t.batch_size and table_is_finite(inputs, Span(0, rows))
            and table_is_finite(wanted, Span(0, rows))):
        return BAD_ROWS
    if atomic_swap(&call.taken, 1):
        return UNAVAILABLE
    t.x, t.t, t.row_count, t.pause_at = inputs, wanted, rows, rows
    begin_epoch(t)
    run_alone(train, t)
    t.cursor = t.reached
    cdef double result = epoch_loss(t)
    atomic_swap(&call.taken, 0)
    if loss != NULL:
        loss[0] = result
    return OK if isfinite(result) else OVERFLOW


@cython.final
@cython.auto_pickle(False)
cdef class Embedding:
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
        workspace.busy = True
        t.order, t.sample_weight, t.self_taught = NULL, NULL, False
        self.workspace, self.call.training = workspace, t
        self.model = Model(t.layers[0].y.width, t.layers[t.depth].y.width, t.batch_size, &self.call,
                           embedded_predict, embedded_train_step)

    @property
    def capsule(self):
        return PyCapsule_New(&self.model, "bpfast.Model.1", NULL)

    def close(self):
        """Wait for a call in progress, and refuse all later ones."""
        if not self.closed:
            self.closed = True
            with nogil:
                while atomic_swap(&self.call.taken, 1):
                    relax()
            self.workspace.busy = False
