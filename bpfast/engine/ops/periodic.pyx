# The periodic embedding of Gorishniy et al., "On Embeddings for Numerical Features", 2022.
#
# Each of the first columns of x gets features cos 2 pi (frequency * x + phase), and a map of its
# own from those to a few values. y is x, then every column's first value, then every second.
#
# The forward pass has a row in each lane, and the backward pass a feature, so that neither sums
# across lanes. The features are worked out twice, which is cheaper than storing them.
#
# Needs: platform/sizes, platform/elementary, matmul/layout, matmul/packing, ops/node

from libc.math cimport M_PI

from bpfast.engine.platform.simd cimport (
    LANES,
    fma,
    load,
    load_first,
    real,
    splat,
    store,
    store_first,
    vec,
)


cdef struct Embedding:
    Py_ssize_t values
    Py_ssize_t columns
    Py_ssize_t features
    real* frequencies        # (columns, features)
    real* phases
    real* maps               # (values, columns, features)


cdef inline Embedding embedding_in(const Node* node, const Frame* frame, real* frequencies,
                                   real* phases, real* maps) noexcept nogil:
    cdef Py_ssize_t size = frame.parameters[node.parameters[0]].panels.width
    cdef Py_ssize_t values = frame.parameters[node.parameters[2]].panels.width // size
    cdef Py_ssize_t columns = (frame.buffers[node.y].width - frame.buffers[node.x].width) // values
    return Embedding(values, columns, size // columns, frequencies, phases, maps)


cdef inline Embedding embedding_of(const Node* node, const Frame* frame) noexcept nogil:
    return embedding_in(node, frame, values_of(node, frame, 0), values_of(node, frame, 1),
                        values_of(node, frame, 2))


cdef inline void embed_column(const Embedding* e, Py_ssize_t column, Py_ssize_t first, int count,
                              vec x, real* target) noexcept nogil:
    # `count` values from the first, each to a square of its own. The count is a constant.
    cdef Py_ssize_t at, size = e.columns * e.features
    cdef const real* maps = e.maps + first * size
    cdef vec[EMBEDDED_VALUES] sums
    cdef vec feature
    cdef int v
    for v in range(count):
        sums[v] = splat(0)
    for at in range(column * e.features, (column + 1) * e.features):
        feature = cosine_of_turns(fma(splat(e.frequencies[at]), x, splat(e.phases[at])))
        for v in range(count):
            sums[v] = fma(splat(maps[v * size + at]), feature, sums[v])
    for v in range(count):
        store(target + v * LANES * LANES, sums[v])


cdef void embed_square(const Embedding* e, const Rows* x, const Rows* y, Py_ssize_t row,
                       int rows, Py_ssize_t column, int columns) noexcept nogil:
    cdef real[LANES * LANES] inputs
    cdef real[EMBEDDED_VALUES * LANES * LANES] outputs
    cdef Py_ssize_t first, v, count
    cdef int j
    transpose(row_of(x, row) + column, x.stride, rows, columns, inputs, LANES, True)
    for first from 0 <= first < e.values by EMBEDDED_VALUES:
        count = min(e.values - first, EMBEDDED_VALUES)
        for j in range(columns):
            if count == 1:
                embed_column(e, column + j, first, 1, load(inputs + j * LANES), outputs + j * LANES)
            elif count == 2:
                embed_column(e, column + j, first, 2, load(inputs + j * LANES), outputs + j * LANES)
            else:
                embed_column(e, column + j, first, 3, load(inputs + j * LANES), outputs + j * LANES)
        for v in range(count):
            transpose(outputs + v * LANES * LANES, LANES, columns, rows,
                      row_of(y, row) + x.width + (first + v) * e.columns + column, y.stride, False)


cdef void periodic_forward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    cdef Rows x = frame.buffers[node.x], y = frame.buffers[node.y]
    cdef Embedding e = embedding_of(node, frame)
    cdef Py_ssize_t first, row, column
    for first from patch.rows.begin <= first < patch.rows.end by LANES:
        for row in range(first, min(first + LANES, patch.rows.end)):
            store(row_of(&y, row) + padded(y.width) - LANES, splat(0))
            copy_padded(row_of(&y, row), row_of(&x, row), x.width)
        for column from 0 <= column < e.columns by LANES:
            embed_square(&e, &x, &y, first, lanes_left(patch.rows.end, first), column,
                         lanes_left(e.columns, column))


cdef inline void add_first(real* target, vec v, int lanes) noexcept nogil:
    store_first(target, load_first(target, lanes) + v, lanes)


cdef inline void descend_features(const Embedding* e, const Embedding* sums, const Rows* x,
                                  const Rows* dy, Span rows, Py_ssize_t column, Py_ssize_t feature,
                                  Py_ssize_t first, int count) noexcept nogil:
    # What `count` values add to the descents of one vector of features. The count is a constant.
    cdef Py_ssize_t row, size = e.columns * e.features, at = column * e.features + feature
    cdef int v, lanes = lanes_left(e.features, feature)
    cdef vec frequency = load_first(e.frequencies + at, lanes)
    cdef vec phase = load_first(e.phases + at, lanes)
    cdef vec[EMBEDDED_VALUES] maps, map_sums
    cdef vec value, turns, cosine, signal, error, frequency_sum = splat(0), phase_sum = splat(0)
    for v in range(count):
        maps[v], map_sums[v] = load_first(e.maps + (first + v) * size + at, lanes), splat(0)
    for row in range(rows.begin, rows.end):
        value = splat(row_of(x, row)[column])
        turns = fma(frequency, value, phase)
        cosine = cosine_of_turns(turns)
        for v in range(count):
            signal = splat(row_of(dy, row)[x.width + (first + v) * e.columns + column])
            map_sums[v] = fma(signal, cosine, map_sums[v])
            error = fma(signal, maps[v], error) if v else signal * maps[v]
        error *= sine_of_turns(turns)
        frequency_sum, phase_sum = fma(error, value, frequency_sum), phase_sum + error
    add_first(sums.frequencies + at, splat(-2 * M_PI) * frequency_sum, lanes)
    add_first(sums.phases + at, splat(-2 * M_PI) * phase_sum, lanes)
    for v in range(count):
        add_first(sums.maps + (first + v) * size + at, map_sums[v], lanes)


cdef void periodic_backward(const Node* node, const Frame* frame, Patch patch) noexcept nogil:
    # Only the parameters' descents: nothing lies below an embedding.
    cdef Rows x = frame.buffers[node.x], dy = frame.buffers[node.dy]
    cdef Embedding sums, e = embedding_of(node, frame)
    cdef Py_ssize_t shard, column, feature, first
    cdef Span rows
    for shard in range(frame.shards.begin, frame.shards.end):
        rows = shard_rows(frame, shard)
        sums = embedding_in(node, frame, cleared_sums(node, frame, 0, shard),
                            cleared_sums(node, frame, 1, shard),
                            cleared_sums(node, frame, 2, shard))
        for column in range(e.columns):
            for feature from 0 <= feature < e.features by LANES:
                for first from 0 <= first < e.values by EMBEDDED_VALUES:
                    if e.values - first == 1:
                        descend_features(&e, &sums, &x, &dy, rows, column, feature, first, 1)
                    elif e.values - first == 2:
                        descend_features(&e, &sums, &x, &dy, rows, column, feature, first, 2)
                    else:
                        descend_features(&e, &sums, &x, &dy, rows, column, feature, first, 3)
