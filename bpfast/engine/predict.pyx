# Forward propagation on the user's own weight arrays, with scratch that belongs to the call.

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, malloc

from bpfast.engine.simd cimport LANES, atomic_add, atomic_swap, real
from bpfast.engine.source cimport SPARSE, Source, Table, dense_source
from bpfast.engine.team cimport Member, Team, run_alone

cdef enum:
    # Enough rows to pay for packing the weights, and a multiple of every tile's height.
    PREDICT_ROWS = 192
    PREDICT_BYTES = 1 << 23
    # In multiply-adds of a vector. Below the first, giving up the GIL costs more than the work.
    # The second pays for starting a thread. The third takes a slow core well under 100 ms.
    BRIEF_WORK = 20000
    THREAD_WORK = 600000
    SLICE_WORK = 40000000

cnp.import_array()
cdef int TYPE_NUMBER = DTYPE.num


cdef struct Prediction:
    int depth
    const Layer* model
    Layer** layers           # a copy for each thread, with its own buffers
    Scratch* scratch
    Table x
    Selection selection
    Py_ssize_t capacity
    Py_ssize_t stored        # the most values in a block of a sparse X
    real* outputs
    bint complement          # the one output y is written as (1 - y, y)
    bint raw                 # the output layer stops at its sums
    int64_t next_row
    Py_ssize_t pause_at
    int64_t failed


cdef void lay_out_prediction(Prediction* p, Arena* arena, int threads) noexcept nogil:
    # Successive layers take turns with two buffers. With no memory yet, this only counts.
    cdef bint counting = arena.memory == NULL
    cdef Py_ssize_t widest = 0
    cdef Arena[2] turns
    cdef Arena spot
    cdef Layer layer
    cdef Layer* layers
    cdef Scratch scratch
    cdef int thread, number
    p.layers = <Layer**>take(arena, threads, sizeof(Layer*))
    p.scratch = <Scratch*>take(arena, threads, sizeof(Scratch))
    turns[0].used = turns[1].used = 0
    for number in range(p.depth + 1):
        spot = Arena(NULL, 0)
        take_block(p, &spot, number)
        turns[number % 2].used = max(turns[number % 2].used, spot.used)
        widest = max(widest, p.model[number].y.width)
    for thread in range(threads):
        layers = <Layer*>take(arena, p.depth + 1, sizeof(Layer))
        scratch = take_scratch(arena, p.capacity, widest, 1)
        for number in range(2):
            turns[number].memory = <char*>take(arena, turns[number].used, 1)
        for number in range(p.depth + 1):
            layer = p.model[number]
            layer.weights.panel = PANEL
            if thread == 0 and number > 0:
                prepare_layer(&layer, arena, number > 1 or p.x.form != SPARSE)
            elif thread > 0 and not counting:
                layer = p.layers[0][number]
            spot = Arena(turns[number % 2].memory, 0)
            layer.y = take_block(p, &spot, number)
            if not counting:
                layers[number] = layer
        if not counting:
            p.layers[thread], p.scratch[thread] = layers, scratch


cdef Rows take_block(const Prediction* p, Arena* arena, int number) noexcept nogil:
    if number == 0 and p.x.form == SPARSE:
        return take_sparse_rows(arena, p.capacity, p.x.width, p.stored)
    return take_rows(arena, p.capacity, p.model[number].y.width)


cdef void prepare_layer(Layer* layer, Arena* arena, bint dense) noexcept nogil:
    # Pads the biases, and transposes weights so narrow that dot products serve them better.
    cdef Panels weights = layer.weights
    cdef const real* biases = layer.biases
    layer.biases = take_reals(arena, padded(weights.width))
    layer.transposed = (dense and 2 * weights.width <= LANES
                        and is_narrow(weights.height, weights.width))
    if layer.transposed:
        layer.weights = Panels(take_reals(arena, weights.width * padded(weights.height)),
                               weights.width, weights.height, padded(weights.height), False)
    if arena.memory != NULL:
        copy_padded(layer.biases, biases, weights.width)
        if layer.transposed:
            import_panels(&layer.weights, True, weights.data)


cdef bint predict_block(const Prediction* p, Layer* layers, const Scratch* scratch,
                        Span rows) noexcept nogil:
    # Returns whether the inputs and outputs are finite. Rows picked by an order count as checked.
    cdef Span block = Span(0, rows.end - rows.begin)
    cdef const Rows* y = &layers[p.depth].y
    cdef Py_ssize_t row, width = y.width + p.complement
    cdef real* outputs = p.outputs + rows.begin * width
    cdef int number
    if p.selection.order == NULL and not table_is_finite(p.x, rows):
        return False
    gather(&p.x, Selection(p.selection.order, rows.begin, p.selection.end), block, layers[0].y)
    for number in range(1, p.depth + 1):
        layers[number - 1].y.height = block.end
        forward(&layers[number],
                IDENTITY if p.raw and number == p.depth else layers[number].activation, NULL,
                Patch(block, Span(0, layers[number].y.width)), scratch)
    for row in range(block.end):
        if p.complement:
            outputs[2 * row], outputs[2 * row + 1] = 1 - row_of(y, row)[0], row_of(y, row)[0]
        else:
            copy_unpadded(outputs + row * width, row_of(y, row), width)
    return all_finite(outputs, block.end * width)


cdef void predict_rows(void* task, Member* me) noexcept nogil:
    cdef Prediction* p = <Prediction*>task
    cdef Py_ssize_t row = atomic_add(&p.next_row, p.capacity)
    while row < p.pause_at:
        if not predict_block(p, p.layers[me.index], &p.scratch[me.index],
                             Span(row, min(row + p.capacity, p.pause_at))):
            atomic_swap(&p.failed, 1)
        row = atomic_add(&p.next_row, p.capacity)


cdef inline bint is_still(array, const real* data, int dimensions, Py_ssize_t first,
                          Py_ssize_t last) noexcept:
    # An array can change its shape, dtype and even its memory, and stay the same object.
    return (cnp.PyArray_Check(array) and cnp.PyArray_DATA(array) == <void*>data
            and cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_TYPE(array) == TYPE_NUMBER
            and cnp.PyArray_NDIM(array) == dimensions and cnp.PyArray_DIM(array, 0) == first
            and cnp.PyArray_DIM(array, dimensions - 1) == last)


@cython.final
@cython.auto_pickle(False)
cdef class Predictor:
    """Predicts with these arrays as they are at each call. Many threads may share one."""

    cdef Layer* model
    cdef int depth
    cdef Py_ssize_t widest
    cdef double work
    cdef list views

    def __cinit__(self, weights, biases, activations):
        cdef const real[:, ::1] w
        cdef const real[::1] b
        cdef Layer* layer
        cdef int number
        self.depth, self.views = len(weights), []
        self.model = <Layer*>calloc(self.depth + 1, sizeof(Layer))
        if self.model == NULL:
            raise MemoryError(f"Could not allocate {self.depth} layers.")
        self.model[0].y.width = len(weights[0])
        for number in range(self.depth):
            layer, w, b = &self.model[number + 1], weights[number], biases[number]
            check_shapes(w, b, max(1, (layer - 1).y.width), max(1, len(biases[number])))
            self.views.append((w, b))
            layer.activation, layer.y.width = ACTIVATIONS[activations[number]], w.shape[1]
            layer.weights = Panels(<real*>&w[0, 0], w.shape[0], w.shape[1], 0, True)
            layer.biases = <real*>&b[0]
            self.widest = max(self.widest, w.shape[1])
            self.work += <double>(w.shape[0] + 16) * padded(w.shape[1]) / LANES

    def __dealloc__(self):
        free(self.model)

    def reads(self, weights, biases):
        """Whether these are lists of the very arrays that this predictor was made from."""
        cdef const Layer* layer
        cdef int number
        if not (type(weights) is list and type(biases) is list
                and len(<list>weights) == len(<list>biases) == self.depth):
            return False
        for number in range(self.depth):
            layer = &self.model[number + 1]
            if not (is_still((<list>weights)[number], layer.weights.data, 2, layer.weights.height,
                             layer.y.width)
                    and is_still((<list>biases)[number], layer.biases, 1, layer.y.width,
                                 layer.y.width)):
                return False
        return True

    def predict(self, x, count_threads, const Py_ssize_t[::1] order=None, bint raw=False,
                bint complement=False):
        """The outputs for a source or a readable array, or None if any value is not finite.

        `count_threads()` is called only where there is enough work for a second thread.
        """
        cdef Source source = x if isinstance(x, Source) else dense_source(x)
        cdef Py_ssize_t width = self.model[self.depth].y.width, widest = self.widest
        cdef Prediction p
        if source.table.width != self.model[0].y.width:
            raise ValueError(f"X has {source.table.width} columns, but the network has "
                             f"{self.model[0].y.width} inputs.")
        check_readable(&source.table)
        complement &= width == 1
        p.depth, p.model, p.x = self.depth, self.model, source.table
        p.selection = Selection(NULL, 0, source.table.height)
        p.complement, p.raw, p.failed = complement, raw, 0
        cdef double work = self.work
        if source.table.form == SPARSE:
            work -= <double>source.table.width * padded(self.model[1].y.width) / LANES
            work += source.mean_stored() * padded(self.model[1].y.width) / LANES
        else:
            widest = max(widest, source.table.width)
        if order is not None:
            source.check_order(&order[0], order.shape[0])
            p.selection = Selection(&order[0], 0, order.shape[0])
        cdef cnp.npy_intp[2] shape = [p.selection.end, width + complement]
        outputs = cnp.PyArray_EMPTY(2, shape, TYPE_NUMBER, 0)
        p.outputs = <real*>cnp.PyArray_DATA(outputs)
        p.capacity = max(1, min(p.selection.end, PREDICT_ROWS,
                                max(TILE_ROWS, PREDICT_BYTES // (widest * <int>sizeof(real)))))
        p.stored = source.most_stored(p.capacity) if source.table.form == SPARSE else 0
        cdef double useful = min(work * p.selection.end / THREAD_WORK, p.selection.end / FEW_ROWS)
        cdef int threads = max(1, <int>min(useful, <double>count_threads())) if useful >= 2 else 1
        p.capacity = min(p.capacity, max(1, (p.selection.end + threads - 1) // threads))
        run_prediction(&p, threads, work)
        return None if p.failed else outputs


cdef int run_prediction(Prediction* p, int threads, double work) except -1:
    cdef Arena arena = Arena(NULL, 0)
    cdef Team team = Team(threads) if threads > 1 else None
    cdef Py_ssize_t rows = round_up(<Py_ssize_t>(SLICE_WORK / work) + 1, p.capacity) * threads
    lay_out_prediction(p, &arena, threads)
    cdef char* memory = <char*>malloc(arena.used + CACHE_LINE)
    if memory == NULL:
        raise MemoryError(f"Could not allocate {arena.used} bytes for a prediction.")
    try:
        arena = arena_in(memory, arena.used)
        lay_out_prediction(p, &arena, threads)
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


def is_finite(Source source not None):
    """Whether every value of a source is finite in this precision."""
    cdef Py_ssize_t row, height = source.table.height
    cdef Py_ssize_t rows = 1 + <Py_ssize_t>(SLICE_WORK / (1.0 + source.mean_stored()))
    cdef bint finite = True
    for row from 0 <= row < height by rows:
        with nogil:
            finite = table_is_finite(source.table, Span(row, min(row + rows, height)))
        if not finite:
            break
        PyErr_CheckSignals()
    return finite
