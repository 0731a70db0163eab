# Forward propagation on the user's own arrays, with scratch that belongs to the call.
#
# A parameter that is not finite must fail the call, but a product that skips zeros may never read
# it. So a call either scans the parameters first or, for a few rows, skips nothing and watches
# the outputs of each operation that has parameters, before an activation can swallow an infinity.
#
# Needs: platform/sizes, platform/arena, matmul/layout, matmul/packing, matmul/operands,
#     rows/conversion, rows/gather, ops/node, ops/activation, schedule/program, schedule/passes,
#     api/arrays

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc

from bpfast.engine.platform.simd cimport (
    LANES,
    atomic_add,
    atomic_swap,
    lane_numbers,
    real,
    splat,
    store_first,
    vec,
    where_greater,
)
from bpfast.engine.platform.team cimport Member, Team, run_alone
from bpfast.engine.rows.source cimport SPARSE, Source, View, dense_source


cdef struct Prediction:
    const Program* program
    const Panels* arrays     # the user's
    Frame* frames            # for each thread
    Part** parts
    View x
    bint sparse              # X stays sparse in its buffer
    Selection selection
    Py_ssize_t capacity
    Py_ssize_t stored        # the most values in a block of a sparse X
    real* outputs
    bint complement          # the one output y is written as (1 - y, y)
    bint raw                 # the last activation is left out
    bint watches
    int64_t next_row
    Py_ssize_t pause_at
    int64_t failed
    int64_t suspect          # a watched output was not finite


cdef Weights take_weights(const Prediction* p, Arena* arena, int at) noexcept nogil:
    # Pads a vector, and transposes weights so narrow that dot products serve them better.
    cdef const Entry* entry = &p.program.entries[at]
    cdef Panels array = p.arrays[at]
    cdef Weights weights
    if not entry.is_matrix:
        weights = Weights(Panels(take_reals(arena, padded(array.width)), 1, array.width, False),
                          False)
        if arena.memory != NULL:
            copy_padded(weights.panels.data, array.data, array.width)
    elif (2 * array.width <= LANES and is_narrow(array.height, array.width)
          and not (p.sparse and entry.node == 0)):
        weights = Weights(Panels(take_reals(arena, array.width * padded(array.height)),
                                 array.width, array.height, False), True)
        if arena.memory != NULL:
            import_panels(&weights.panels, True, array.data)
    else:
        weights = Weights(array, False)
    return weights


cdef Rows* take_block(const Prediction* p, Arena* arena) noexcept nogil:
    cdef Rows* buffers = <Rows*>take(arena, p.program.buffer_count, sizeof(Rows))
    cdef const Buffer* buffer
    cdef Rows rows
    cdef int at
    for at in range(p.program.buffer_count):
        buffer = &p.program.buffers[at]
        rows = rows_at(NULL, p.capacity, buffer.width)
        if at == 0 and p.sparse:
            rows = take_sparse_rows(arena, p.capacity, buffer.width, p.stored)
        elif buffer.memory == at:
            rows.data = take_reals(arena, p.capacity * buffer.room)
        elif arena.memory != NULL:
            rows.data = buffers[buffer.memory].data
        if arena.memory != NULL:
            buffers[at] = rows
    return buffers


cdef void take_prediction(Prediction* p, Arena* arena, int threads) noexcept nogil:
    # With no memory yet, this only counts.
    cdef const Program* program = p.program
    cdef Weights* parameters = <Weights*>take(arena, program.parameter_count, sizeof(Weights))
    cdef Weights weights
    cdef Scratch scratch
    cdef Rows* buffers
    cdef Part* parts
    cdef Frame* frame
    cdef int at
    p.frames = <Frame*>take(arena, threads, sizeof(Frame))
    p.parts = <Part**>take(arena, threads, sizeof(Part*))
    for at in range(program.parameter_count):
        weights = take_weights(p, arena, at)
        if arena.memory != NULL:
            parameters[at] = weights
    for at in range(threads):
        parts = <Part*>take(arena, program.node_count, sizeof(Part))
        buffers = take_block(p, arena)
        scratch = take_scratch(arena, p.capacity, max(program.inputs, program.widest), 1)
        scratch.skips = not p.watches
        if arena.memory != NULL:
            frame, p.parts[at] = &p.frames[at], parts
            frame.buffers, frame.parameters, frame.scratch = buffers, parameters, scratch
            frame.random = Randomness(0, 0, 0, 0)


cdef inline bint rows_are_finite(const Rows* rows) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(rows.height):
        if not all_finite(row_of(rows, row), rows.width):
            return False
    return True


cdef void write_complements(const Rows* y, bint from_sums, real* outputs) noexcept nogil:
    # (1 - y, y). From a sigmoid's sums s, 1 - y is sigmoid(-s), which keeps its digits when small.
    cdef Py_ssize_t row
    cdef vec v, is_second = lane_numbers()
    for row in range(y.height):
        v = splat(row_of(y, row)[0])
        if from_sums:
            v = activate(SIGMOID, where_greater(is_second, splat(0), v, -v)).y
        else:
            v = where_greater(is_second, splat(0), v, splat(1) - v)
        store_first(outputs + 2 * row, v, 2)


cdef bint predict_block(Prediction* p, const Frame* frame, Part* parts, Span rows,
                        Member* me) noexcept nogil:
    # Returns whether the inputs and outputs are finite. Rows picked by an order count as checked.
    cdef Span block = Span(0, rows.end - rows.begin)
    cdef const Node* nodes = p.program.nodes
    cdef int at, first = 0, last = p.program.node_count - 1
    cdef bint from_sums = p.complement and not p.raw and nodes[last].function == SIGMOID
    cdef bint stops = p.raw or from_sums
    cdef const Rows* y = &frame.buffers[nodes[last].x if stops else nodes[last].y]
    cdef Py_ssize_t row, width = y.width + p.complement
    cdef real* outputs = p.outputs + rows.begin * width
    if p.selection.order == NULL and not view_is_finite(p.x, rows):
        return False
    for at in range(p.program.buffer_count):
        frame.buffers[at].height = block.end
    gather(&p.x, Selection(p.selection.order, rows.begin, p.selection.end), block, frame.buffers[0])
    for at in range(last + 1):
        parts[at] = Part(Patch(block, Span(0, frame.buffers[nodes[at].y].width)), False, False)
        if p.watches and nodes[at].parameters[0] != NONE:
            forward(nodes, Span(first, at + 1), frame, parts, me)
            first = at + 1
            if not rows_are_finite(&frame.buffers[nodes[at].y]):
                atomic_swap(&p.suspect, 1)
    forward(nodes, Span(first, last + 1 - stops), frame, parts, me)
    if p.complement:
        write_complements(y, from_sums, outputs)
    else:
        for row in range(block.end):
            copy_unpadded(outputs + row * width, row_of(y, row), width)
    return all_finite(outputs, block.end * width)


cdef void predict_rows(void* task, Member* me) noexcept nogil:
    cdef Prediction* p = <Prediction*>task
    cdef Py_ssize_t row = atomic_add(&p.next_row, p.capacity)
    while row < p.pause_at:
        if not predict_block(p, &p.frames[me.index], p.parts[me.index],
                             Span(row, min(row + p.capacity, p.pause_at)), me):
            atomic_swap(&p.failed, 1)
        row = atomic_add(&p.next_row, p.capacity)


cdef int run_prediction(Prediction* p, int threads, double work) except -1:
    cdef Arena arena = Arena(NULL, 0)
    cdef Team team = Team(threads) if threads > 1 else None
    cdef Py_ssize_t rows = round_up(<Py_ssize_t>(SLICE_WORK / work) + 1, p.capacity) * threads
    take_prediction(p, &arena, threads)
    cdef char* memory = <char*>malloc(arena.used + CACHE_LINE)
    if memory == NULL:
        raise MemoryError(f"Could not allocate {arena.used} bytes for a prediction.")
    try:
        arena = arena_in(memory, arena.used)
        take_prediction(p, &arena, threads)
        p.pause_at = 0
        while p.pause_at < p.selection.end and not p.failed:
            p.next_row, p.pause_at = p.pause_at, min(p.pause_at + rows, p.selection.end)
            if work * p.selection.end < BRIEF_WORK:
                run_alone(predict_rows, p)
                continue
            with nogil:
                if threads > 1:
                    team.run(predict_rows, p, threads)
                else:
                    run_alone(predict_rows, p)
            PyErr_CheckSignals()
    finally:
        free(memory)
    return 0


cdef bint arrays_are_finite(const Panels* arrays, int count) noexcept:
    cdef Py_ssize_t at, size
    cdef bint finite = True
    for at in range(count):
        size = arrays[at].height * arrays[at].width
        if size < BRIEF_WORK * LANES:
            finite &= all_finite(arrays[at].data, size)
        else:
            with nogil:
                finite &= all_finite(arrays[at].data, size)
    return finite


@cython.final
@cython.auto_pickle(False)
cdef class Predictor:
    """Predicts with these arrays as they are at each call. Many threads may share one."""

    cdef PlannedGraph fused, unfused
    cdef Panels* arrays
    cdef list owners
    cdef double work

    def __cinit__(self, graph, arrays):
        cdef const Entry* entry
        cdef int at
        self.fused, self.unfused = planned(graph, "predict"), planned(graph, "check")
        self.owners = list(arrays)
        check_arrays(&self.fused.program, graph, self.owners, False)
        self.arrays = <Panels*>calloc(len(self.owners), sizeof(Panels))
        if self.arrays == NULL:
            raise MemoryError(f"Could not allocate {len(self.owners)} parameters.")
        for at in range(len(self.owners)):
            entry = &self.fused.program.entries[at]
            self.arrays[at] = Panels(values_in(self.owners, at), entry.height, entry.width, True)
            if entry.is_matrix:
                self.work += <double>(entry.height + 16) * padded(entry.width) / LANES

    def __dealloc__(self):
        free(self.arrays)

    def reads(self, *lists):
        """Whether these lists, one after another, hold the very arrays that it was made from."""
        cdef const Program* program = &self.fused.program
        cdef int at = 0
        for arrays in lists:
            if type(arrays) is not list or at + len(<list>arrays) > program.parameter_count:
                return False
            # An array can change its shape, dtype and even its memory, and stay the same object.
            for array in <list>arrays:
                if not (fits(array, &program.entries[at])
                        and cnp.PyArray_DATA(array) == <void*>self.arrays[at].data):
                    return False
                at += 1
        return at == program.parameter_count

    def predict(self, x, count_threads, const Py_ssize_t[::1] order=None, bint raw=False,
                bint complement=False):
        """The outputs for a source or a readable array, or None if any value is not finite.

        That holds for the rows, the parameters and the outputs. `count_threads()` is called only
        where there is enough work for a second thread.
        """
        cdef Source source = x if isinstance(x, Source) else dense_source(x)
        cdef const Program* program = &self.fused.program
        cdef Py_ssize_t widest = program.widest
        cdef Prediction p
        if source.view.width != program.inputs:
            raise ValueError(f"X has {source.view.width} columns, but the network has "
                             f"{program.inputs} inputs.")
        check_readable(&source.view)
        p.arrays, p.x = self.arrays, source.view
        p.selection = Selection(NULL, 0, source.view.height)
        p.sparse = source.view.form == SPARSE and program.takes_sparse_rows
        p.complement, p.raw, p.failed, p.suspect = complement and program.outputs == 1, raw, 0, 0
        if order is not None:
            source.check_order(&order[0], order.shape[0])
            p.selection = Selection(&order[0], 0, order.shape[0])
        cdef Py_ssize_t rows = p.selection.end
        cdef double work = self.work, scan
        cdef const Panels* first
        p.watches = 0 < rows < LEAST_SCANNED_ROWS
        if p.sparse:
            # Sparse rows read only some of the first weights, whether they are watched or not.
            first = &self.arrays[program.nodes[0].parameters[0]]
            scan = <double>first.height * padded(first.width) / LANES
            work += scan * (source.mean_stored() / first.height - 1)
            if first.height * first.width > MOST_SCANNED_WEIGHTS and SCAN_ODDS * work * rows < scan:
                p.watches = True
            elif p.watches and not arrays_are_finite(first, 1):
                return None
        else:
            widest = max(widest, program.inputs)
        if not (p.watches or arrays_are_finite(self.arrays, program.parameter_count)):
            return None
        p.program = &self.unfused.program if p.watches else &self.fused.program
        cdef cnp.npy_intp[2] shape = [rows, program.outputs + p.complement]
        outputs = cnp.PyArray_EMPTY(2, shape, TYPE_NUMBER, 0)
        p.outputs = <real*>cnp.PyArray_DATA(outputs)
        p.capacity = max(1, min(rows, PREDICT_ROWS,
                                max(TILE_ROWS, PREDICT_BYTES // (widest * <int>sizeof(real)))))
        p.stored = source.most_stored(p.capacity) if p.sparse else 0
        cdef double useful = min(work * rows / THREAD_WORK, rows / FEW_ROWS)
        cdef int threads = max(1, <int>min(useful, <double>count_threads())) if useful >= 2 else 1
        p.capacity = min(p.capacity, max(1, (rows + threads - 1) // threads))
        run_prediction(&p, threads, work)
        # Finite parameters can give an infinite sum too, which an activation may bring back.
        if p.failed or (p.suspect and not arrays_are_finite(self.arrays, program.parameter_count)):
            return None
        return outputs
