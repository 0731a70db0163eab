# Forward propagation on the user's own arrays, with scratch that belongs to the call.
#
# A parameter that is not finite must fail the call. The products note a weight or a sum that is
# not, and the parameters are then scanned, since finite ones can give an infinite sum too.
#
# Threads claim blocks of rows or, of a single block, pieces of each layer's units. So the caller
# starts at once, and a thread that comes late takes less.
#
# Needs: platform/sizes, platform/arena, matmul/layout, matmul/packing, matmul/operands,
#     rows/conversion, rows/gather, ops/node, ops/activation, schedule/program, schedule/passes,
#     schedule/division, api/arrays

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc

from bpfast.engine.platform.simd cimport (
    LANES,
    PAIRS,
    atomic_add,
    atomic_get,
    atomic_swap,
    lane_numbers,
    load,
    real,
    splat,
    store_first,
    vec,
    where_greater,
)
from bpfast.engine.platform.team cimport (
    Member,
    Team,
    await_count,
    borrow_team,
    count_up,
    return_team,
    run_alone,
)
from bpfast.engine.rows.source cimport DENSE, SPARSE, Source, View, dense_source


cdef struct Prediction:
    const Program* program
    const Panels* arrays     # the user's
    Frame* frames            # for each thread
    Part** parts
    View x
    bint sparse              # X stays sparse in its buffer
    int sparse_weights       # the matrix that sparse rows multiply, or NONE
    Selection selection
    Py_ssize_t capacity
    Py_ssize_t stored        # the most values in a block of a sparse X
    real* outputs
    bint complement          # the one output y is written as (1 - y, y)
    bint raw                 # the last activation is left out
    bint by_units            # the threads share one block
    int64_t next_row
    int64_t next_piece
    int64_t finished_pieces
    Py_ssize_t pause_at
    int64_t failed
    bint suspect             # a parameter may not be finite


cdef inline void take_weights(Prediction* p, Arena* arena, int at, Weights* weights) noexcept nogil:
    # Pads a vector, and transposes weights so narrow that dot products serve them better. Many
    # blocks of rows share one packed copy of the others.
    cdef const Entry* entry = &p.program.entries[at]
    cdef const Panels* array = &p.arrays[at]
    cdef Panels* copy = &weights.panels
    weights.transposed = (entry.is_matrix and 2 * array.width <= LANES
                          and is_narrow(array.height, array.width)
                          and at != p.sparse_weights)
    if entry.is_matrix and not weights.transposed and (
            p.selection.end < LEAST_SHARING_BLOCKS * PREDICT_ROWS or at == p.sparse_weights):
        copy[0] = array[0]
        return
    copy.height, copy.width, copy.plain = array.height, array.width, False
    if weights.transposed:
        copy.height, copy.width = array.width, array.height
    copy.data = take_reals(arena, copy.height * padded(copy.width))
    if arena.memory == NULL:
        return
    if entry.is_matrix:
        p.failed |= not import_panels(copy, weights.transposed, array.data)
    else:
        p.failed |= not is_clear(copy_checked(copy.data, array.data, array.width))


cdef Rows* take_block(const Prediction* p, Arena* arena) noexcept nogil:
    cdef Rows* buffers = <Rows*>take(arena, p.program.buffer_count, sizeof(Rows))
    cdef const Buffer* buffer
    cdef Rows counted
    cdef Rows* rows
    cdef int at
    for at in range(p.program.buffer_count):
        buffer, rows = &p.program.buffers[at], &counted if arena.memory == NULL else &buffers[at]
        rows.width, rows.stride, rows.extents = buffer.width, stride_for(buffer.width), NULL
        if at == 0 and p.sparse:
            rows[0] = take_sparse_rows(arena, p.capacity, buffer.width, p.stored)
        elif buffer.sparse:
            rows[0] = take_levels(p.program, arena, p.capacity)
        elif buffer.memory == at:
            rows.data = take_reals(arena, p.capacity * buffer.room)
        elif arena.memory != NULL:
            rows.data = buffers[buffer.memory].data
    return buffers


cdef void take_prediction(Prediction* p, Arena* arena, int threads) noexcept nogil:
    # With no memory yet, this only counts.
    cdef const Program* program = p.program
    cdef Weights* parameters = <Weights*>take(arena, program.parameter_count, sizeof(Weights))
    cdef Weights counted_weights
    cdef Frame counted_frame
    cdef Part* parts
    cdef Frame* frame
    cdef Rows* buffers = NULL
    cdef int at
    p.frames = <Frame*>take(arena, threads, sizeof(Frame))
    p.parts = <Part**>take(arena, threads, sizeof(Part*))
    for at in range(program.parameter_count):
        take_weights(p, arena, at, &counted_weights if arena.memory == NULL else &parameters[at])
    for at in range(threads):
        frame = &counted_frame if arena.memory == NULL else &p.frames[at]
        parts = <Part*>take(arena, program.node_count, sizeof(Part))
        if at == 0 or not p.by_units:
            buffers = take_block(p, arena)
        frame.buffers, frame.parameters = buffers, parameters
        take_scratch(&frame.scratch, arena, p.capacity, max(program.inputs, program.widest), 1, at)
        frame.random = Randomness(0, 0, 0, 0)
        if arena.memory != NULL:
            p.parts[at] = parts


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


cdef inline bint is_from_sums(const Prediction* p) noexcept nogil:
    return (p.complement and not p.raw
            and p.program.nodes[p.program.node_count - 1].function == SIGMOID)


cdef inline int count_nodes(const Prediction* p) noexcept nogil:
    # Those that run.
    return p.program.node_count - (p.raw or is_from_sums(p))


cdef inline bint is_read_in_place(const Prediction* p) noexcept nogil:
    # The tile needs no padding in A. Dot products, pairs and all other operations do.
    cdef const Program* program = p.program
    if not (p.selection.order == NULL and p.x.form == DENSE and is_native(&p.x)):
        return False
    if p.x.width % LANES == 0:
        return program.only_reads_x
    return (program.takes_sparse_rows and not PAIRS
            and not p.frames[0].parameters[program.sparse_weights].transposed)


cdef bint load_block(Prediction* p, Rows* buffers, Span rows) noexcept nogil:
    # Returns whether the rows are finite. Those picked by an order count as checked.
    cdef int at
    if p.selection.order == NULL and not view_is_finite(p.x, rows):
        atomic_swap(&p.failed, 1)
        return False
    for at in range(p.program.buffer_count):
        buffers[at].height = rows.end - rows.begin
    if is_read_in_place(p):
        buffers[0].data = <real*>(p.x.values + rows.begin * p.x.row_bytes)
        buffers[0].stride = p.x.row_bytes // <Py_ssize_t>sizeof(real)
        return True
    gather_inputs(p.program, &p.x, Selection(p.selection.order, rows.begin, p.selection.end),
                  Span(0, rows.end - rows.begin), buffers)
    return True


cdef void run_nodes(const Prediction* p, Span some, Span columns, Member* me) noexcept nogil:
    cdef const Frame* frame = &p.frames[me.index]
    cdef const Rows* y
    cdef Py_ssize_t at
    for at in range(some.begin, some.end):
        y = &frame.buffers[p.program.nodes[at].y]
        p.parts[me.index][at] = Part(
            Patch(Span(0, y.height), Span(columns.begin, min(columns.end, y.width))), False, False)
    forward(p.program.nodes, some, frame, p.parts[me.index], me)


cdef void store_block(Prediction* p, const Rows* buffers, Py_ssize_t first) noexcept nogil:
    cdef const Rows* y = &buffers[p.program.nodes[count_nodes(p) - 1].y]
    cdef Py_ssize_t row, width = y.width + p.complement
    cdef real* outputs = p.outputs + first * width
    if p.complement:
        write_complements(y, is_from_sums(p), outputs)
    else:
        for row in range(y.height):
            copy_unpadded(outputs + row * width, row_of(y, row), width)
    if not all_finite(outputs, y.height * width):
        atomic_swap(&p.failed, 1)


cdef void predict_rows(void* task, Member* me) noexcept nogil:
    cdef Prediction* p = <Prediction*>task
    cdef Rows* buffers = p.frames[me.index].buffers
    cdef Py_ssize_t row = atomic_add(&p.next_row, p.capacity)
    while row < p.pause_at:
        if load_block(p, buffers, Span(row, min(row + p.capacity, p.pause_at))):
            run_nodes(p, Span(0, count_nodes(p)), Span(0, p.program.widest), me)
            store_block(p, buffers, row)
        row = atomic_add(&p.next_row, p.capacity)


cdef void predict_units(void* task, Member* me) noexcept nogil:
    # The first piece loads the block. Then each stage is a node and those after it that take any
    # patch, and its pieces wait for all earlier ones.
    cdef Prediction* p = <Prediction*>task
    cdef const Node* nodes = p.program.nodes
    cdef Py_ssize_t width, size, pieces, piece, earlier = 1
    cdef Span stage = Span(0, 0)
    if me.index == 0:
        load_block(p, p.frames[0].buffers, Span(0, p.selection.end))
        count_up(me, &p.finished_pieces)
    await_count(me, &p.finished_pieces, 1)
    if atomic_get(&p.failed):
        return
    piece = atomic_add(&p.next_piece, 1)
    while stage.end < count_nodes(p):
        stage = Span(stage.end, stage.end + 1)
        while stage.end < count_nodes(p) and nodes[stage.end].split == BY_ELEMENTS:
            stage.end += 1
        width = p.program.buffers[nodes[stage.begin].y].width
        size = PANEL if nodes[stage.begin].split == BY_UNITS else width
        pieces = (width + size - 1) // size
        while piece < earlier + pieces:
            await_count(me, &p.finished_pieces, earlier)
            run_nodes(p, stage, Span((piece - earlier) * size, (piece - earlier + 1) * size), me)
            count_up(me, &p.finished_pieces)
            piece = atomic_add(&p.next_piece, 1)
        earlier += pieces
    if me.index == 0:
        await_count(me, &p.finished_pieces, earlier)
        store_block(p, p.frames[0].buffers, 0)


cdef int divide_rows(Prediction* p, double work, Py_ssize_t widest, count_threads) except -1:
    # Chooses the blocks, and returns the number of threads.
    cdef Py_ssize_t rows = p.selection.end, pieces = p.program.widest // PANEL
    cdef int threads = count_useful_threads(work * max(rows, READING_ROWS), WAKING_WORK,
                                            count_threads)
    p.capacity = max(1, min(rows, PREDICT_ROWS,
                            max(TILE_ROWS, PREDICT_BYTES // (widest * <int>sizeof(real)))))
    p.by_units = (threads > 1 and rows == p.capacity and rows < threads * LEAST_OWN_ROWS
                  and pieces > max(1, rows // LEAST_OWN_ROWS))
    if p.by_units:
        return min(threads, pieces)
    threads = max(1, min(threads, rows // FEW_ROWS))
    p.capacity = min(p.capacity, max(1, (rows + threads - 1) // threads))
    return threads


cdef int run_prediction(Prediction* p, int threads, double work) except -1:
    cdef Arena arena = Arena(NULL, 0)
    cdef int at
    cdef Team team = borrow_team(threads) if threads > 1 else None
    cdef Py_ssize_t rows = round_up(<Py_ssize_t>(SLICE_WORK / work) + 1, p.capacity) * threads
    take_prediction(p, &arena, threads)
    cdef char* memory = <char*>malloc(arena.used + CACHE_LINE)
    if memory == NULL:
        raise MemoryError(f"Could not allocate {arena.used} bytes for a prediction.")
    try:
        arena = arena_in(memory, arena.used)
        take_prediction(p, &arena, threads)
        p.pause_at, p.next_piece, p.finished_pieces = 0, 1, 0
        while p.pause_at < p.selection.end and not p.failed:
            p.next_row, p.pause_at = p.pause_at, min(p.pause_at + rows, p.selection.end)
            if work * p.selection.end < BRIEF_WORK:
                run_alone(predict_rows, p)
                continue
            with nogil:
                if p.by_units:
                    team.offer(predict_units, p, threads)
                elif threads > 1:
                    team.offer(predict_rows, p, threads)
                else:
                    run_alone(predict_rows, p)
            PyErr_CheckSignals()
        for at in range(threads):
            p.suspect |= not is_clear(load(p.frames[at].scratch.check))
    finally:
        free(memory)
        if threads > 1:
            return_team(team)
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

    cdef PlannedGraph owner
    cdef Panels* arrays
    cdef list owners
    cdef double work

    def __cinit__(self, graph, arrays):
        cdef const Entry* entry
        cdef int at
        self.owner = planned(graph, "predict")
        self.owners = list(arrays)
        check_arrays(&self.owner.program, graph, self.owners, False)
        self.arrays = <Panels*>calloc(len(self.owners), sizeof(Panels))
        if self.arrays == NULL:
            raise MemoryError(f"Could not allocate {len(self.owners)} parameters.")
        for at in range(len(self.owners)):
            entry = &self.owner.program.entries[at]
            self.arrays[at] = Panels(values_in(self.owners, at), entry.height, entry.width, True)
            if entry.is_matrix:
                self.work += <double>(entry.height + 16) * padded(entry.width) / LANES
            elif entry.dimensions > 1:
                # An embedding's feature takes about as long as three for each of its parameters.
                self.work += 3.0 * entry.width / LANES

    def __dealloc__(self):
        free(self.arrays)

    def reads(self, *lists):
        """Whether these lists, one after another, hold the very arrays that it was made from."""
        cdef int at = 0
        for arrays in lists:
            at = self.read_on(arrays, at)
        return at == self.owner.program.parameter_count

    cdef int read_on(self, arrays, int at) except -2:
        # The place after these arrays, if they are its own from `at` on. Otherwise NONE.
        cdef const Program* program = &self.owner.program
        if at == NONE or type(arrays) is not list:
            return NONE
        # An array can change its shape, dtype and even its memory, and stay the same object.
        for array in <list>arrays:
            if not (at < program.parameter_count and fits(array, &program.entries[at])
                    and cnp.PyArray_DATA(array) == <void*>self.arrays[at].data):
                return NONE
            at += 1
        return at

    cpdef predict(self, x, count_threads, order=None, bint raw=False, bint complement=False):
        """The outputs for a source or a readable array, or None if any value is not finite.

        That holds for the rows, the parameters and the outputs. `count_threads()` is called only
        where there is enough work for a second thread.
        """
        cdef Source source = x if isinstance(x, Source) else dense_source(x)
        cdef const Program* program = &self.owner.program
        cdef Py_ssize_t widest = program.widest
        cdef const Py_ssize_t[::1] picked
        cdef Prediction p
        if source.view.width != program.inputs:
            raise ValueError(f"X has {source.view.width} columns, but the network has "
                             f"{program.inputs} inputs.")
        check_readable(&source.view)
        p.arrays, p.x = self.arrays, source.view
        p.selection = Selection(NULL, 0, source.view.height)
        p.sparse = source.view.form == SPARSE and program.takes_sparse_rows
        p.complement, p.raw, p.failed = complement and program.outputs == 1, raw, 0
        if order is not None:
            picked = order
            source.check_order(&picked[0], picked.shape[0])
            p.selection = Selection(&picked[0], 0, picked.shape[0])
        cdef Py_ssize_t rows = p.selection.end
        cdef double work = self.work, scan
        cdef const Panels* first
        p.program, p.suspect = program, rows == 0
        p.sparse_weights = program.sparse_weights if p.sparse or program.levels != NONE else NONE
        if p.sparse_weights != NONE:
            # Sparse rows read only some of the first weights.
            first = &self.arrays[p.sparse_weights]
            scan = <double>first.height * padded(first.width) / LANES
            # Finding a row's levels takes about as long as reading one in a vector of them.
            work += scan * (source.mean_stored() / first.height if p.sparse else 1.0 / LANES) - scan
            if (first.height * first.width <= MOST_SCANNED_WEIGHTS
                    or SCAN_ODDS * work * rows >= scan) and not arrays_are_finite(first, 1):
                return None
        if not p.sparse:
            widest = max(widest, program.inputs)
        cdef cnp.npy_intp[2] shape = [rows, program.outputs + p.complement]
        outputs = cnp.PyArray_EMPTY(2, shape, TYPE_NUMBER, 0)
        p.outputs = <real*>cnp.PyArray_DATA(outputs)
        cdef int threads = divide_rows(&p, work, widest, count_threads)
        p.stored = source.most_stored(p.capacity) if p.sparse else 0
        run_prediction(&p, threads, work)
        if p.failed or (p.suspect and not arrays_are_finite(self.arrays, program.parameter_count)):
            return None
        return outputs
