# Forward propagation where each row of X comes several times in a row, as for a Jacobian.
#
# Needs: matmul/layout, ops/node, schedule/passes, schedule/training

from bpfast.engine.platform.team cimport Member


cdef void spread(const Rows* values, Span rows, Py_ssize_t skipped,
                 Py_ssize_t copies) noexcept nogil:
    # From the different rows, at the start, to all. The first lacks `skipped` of its copies.
    cdef Py_ssize_t row, source
    for row in range(rows.end - 1, rows.begin, -1):
        source = rows.begin + (row - rows.begin + skipped) // copies
        if source != row:
            copy_padded(row_of(values, row), row_of(values, source), padded(values.width))


cdef bint forward_once_a_row(const Training* t, Worker* w, const Block* block,
                             Member* me) noexcept nogil:
    # Returns False, and does nothing, where threads divide a layer by its units.
    cdef const Node* nodes = t.program.nodes
    cdef const Rows* x = &w.frame.buffers[0]
    cdef int at, saved, last = t.program.node_count - 1
    cdef Py_ssize_t row, skipped = (block.selection.first + w.rows.begin) % t.copies
    cdef Span different = Span(w.rows.begin, w.rows.begin)
    for at in range(last):
        if w.forward[at].shared:
            return False
    for row in range(w.rows.begin, w.rows.end):
        if row == w.rows.begin or (row - w.rows.begin + skipped) % t.copies == 0:
            copy_padded(row_of(x, different.end), row_of(x, row), x.width)
            different.end += 1
    for at in range(last):
        w.forward[at].patch.rows = different
    forward(nodes, Span(0, last), &w.frame, w.forward, me)
    spread(x, w.rows, skipped, t.copies)
    for at in range(last):
        w.forward[at].patch.rows = w.rows
        if nodes[at].y != nodes[at].x:
            spread(&w.frame.buffers[nodes[at].y], w.rows, skipped, t.copies)
        for saved in range(2):
            if nodes[at].saved[saved] != NONE:
                spread(&w.frame.buffers[nodes[at].saved[saved]], w.rows, skipped, t.copies)
    return True
