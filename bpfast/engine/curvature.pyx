"""The passes over vectors and matrices that L-BFGS and BFGS make, in float64.

Throughout, s is an iteration's step, y is its change of gradient, g is the gradient after it,
and H estimates the inverse of the Hessian.
"""

import numpy as np

from libc.math cimport NAN, isfinite, sqrt
from libc.string cimport memcpy, memset

from bpfast.engine.platform.simd cimport (
    LANES,
    absolute,
    first_lane,
    fma,
    lane_numbers,
    load,
    max_across,
    maximum,
    minimum,
    splat,
    store,
    sum_across,
    vec,
)
from bpfast.engine.platform.team cimport Member, Team, run_alone

cdef enum:
    # Vectors are padded with zeros to whole cache lines of this many values, so no loop has a tail.
    LINE = 8
    # The pairs (s, y) that L-BFGS keeps: SciPy's number.
    MEMORY = 10
    # A pass over many vectors takes this many values of each in turn. Four such pieces fit in
    # the second cache.
    PIECE = 8192
    # The rows of H that a pass takes together. Each needs four registers. It divides LINE.
    PANEL = 4
    # Threads share H in parts, whose number depends only on its size, so that no bit depends on
    # the threads. A part has at most this many values, about the second cache's worth...
    PART = 150_000
    # ...unless there would be more parts than this. Each adds a vector to sum up.
    MOST_PARTS = 16

# H's scale grows without end. Past this, it is multiplied into the triangle, long before either
# could overflow or underflow.
cdef double LARGEST_SCALE = 1e30


cdef inline Py_ssize_t padded(Py_ssize_t count) noexcept nogil:
    return (count + LINE - 1) // LINE * LINE


cdef object aligned_zeros(Py_ssize_t count):
    values = np.zeros(count + LINE)
    cdef Py_ssize_t skip = -(<size_t>address(values) // sizeof(double)) % LINE
    return values[skip : skip + count]


cdef double* address(double[::1] values) except? NULL:
    return &values[0]


cdef inline double total(vec values) noexcept nogil:
    return first_lane(sum_across(values))


cdef inline double dot(const double* a, const double* b, Py_ssize_t n) noexcept nogil:
    cdef vec products = splat(0)
    cdef Py_ssize_t i
    for i in range(n // LANES):
        products = fma(load(a + i * LANES), load(b + i * LANES), products)
    return total(products)


cdef inline void rescale(double* out, double a, const double* x, Py_ssize_t n) noexcept nogil:
    # out = a x
    cdef Py_ssize_t i
    for i in range(n // LANES):
        store(out + i * LANES, splat(a) * load(x + i * LANES))


cdef inline void combine(
    double* out, double a, const double* x, double b, const double* y, Py_ssize_t n
) noexcept nogil:
    # out = a x + b y
    cdef Py_ssize_t i
    for i in range(n // LANES):
        store(
            out + i * LANES, fma(splat(a), load(x + i * LANES), splat(b) * load(y + i * LANES))
        )


cdef inline void add_both(
    double* out, double a, const double* x, double b, const double* y, Py_ssize_t n
) noexcept nogil:
    # out += a x + b y
    cdef Py_ssize_t i
    cdef vec partial
    for i in range(n // LANES):
        partial = fma(splat(a), load(x + i * LANES), load(out + i * LANES))
        store(out + i * LANES, fma(splat(b), load(y + i * LANES), partial))


cdef class Line:
    """The line origin + step * direction, with one point on it and that point's gradient."""

    cdef readonly object point, gradient
    # The gradient's largest magnitude and its length, as of the last `measure` or `retreat`.
    cdef readonly double largest, length
    cdef Py_ssize_t count, n  # without and with the padding
    cdef double* x
    cdef double* g
    cdef double* origin
    cdef double* origin_gradient
    cdef double* direction
    cdef object vectors

    def __cinit__(self, const double[:] start not None):
        self.count = start.shape[0]
        self.n = padded(self.count)
        self.vectors = aligned_zeros(5 * self.n)
        self.x = address(self.vectors)
        self.g = self.x + self.n
        self.origin = self.g + self.n
        self.origin_gradient = self.origin + self.n
        self.direction = self.origin_gradient + self.n
        self.point = self.vectors[: self.count]
        self.gradient = self.vectors[self.n : self.n + self.count]
        self.point[:] = start

    def move(self, double step):
        """Put the point at this step from the origin."""
        with nogil:
            combine(self.x, step, self.direction, 1, self.origin, self.n)

    def measure(self):
        """The gradient's slope along the line, or NaN if the gradient's length is not finite."""
        cdef vec slope = splat(0), squares = splat(0), largest = splat(0), g
        cdef Py_ssize_t i
        with nogil:
            for i in range(self.n // LANES):
                g = load(self.g + i * LANES)
                slope = fma(g, load(self.direction + i * LANES), slope)
                squares = fma(g, g, squares)
                largest = maximum(largest, absolute(g))
        self.largest, self.length = first_lane(max_across(largest)), sqrt(total(squares))
        return total(slope) if isfinite(self.length) else NAN

    def retreat(self):
        """Put the point and the gradient back as they were at the origin."""
        with nogil:
            memcpy(self.x, self.origin, self.n * sizeof(double))
            memcpy(self.g, self.origin_gradient, self.n * sizeof(double))
        self.measure()

    cdef double begin(self, Py_ssize_t first, Py_ssize_t n) noexcept nogil:
        # Makes the point the origin, in these n values. Returns their share of the slope.
        memcpy(self.origin + first, self.x + first, n * sizeof(double))
        memcpy(self.origin_gradient + first, self.g + first, n * sizeof(double))
        return dot(self.g + first, self.direction + first, n)


cdef class RecentSteps:
    """L-BFGS's H: the last pairs (s, y), applied to a multiple of the identity.

    The two-loop recursion of Nocedal (1980) runs on the vectors' inner products. So an iteration
    reads the pairs twice, in `learn` and in `aim`, and only writes the newest.
    """

    cdef readonly int updates  # the pairs held
    cdef int oldest
    cdef Line line
    cdef object storage
    cdef double* pairs  # (MEMORY, 2, n), a ring
    # Inner products by age, oldest first. sy[i][j] is s_i . y_j, and is kept for i <= j.
    cdef double sy[MEMORY][MEMORY]
    cdef double yy[MEMORY][MEMORY]
    cdef double sg[MEMORY]
    cdef double yg[MEMORY]

    def __cinit__(self, Line line not None):
        self.line = line
        self.storage = aligned_zeros(2 * MEMORY * line.n)
        self.pairs = address(self.storage)

    cdef inline double* pair(self, int age) noexcept nogil:
        return self.pairs + (self.oldest + age) % MEMORY * 2 * self.line.n

    def forget(self):
        """Make H the identity."""
        self.updates = 0

    def learn(self, double step, double sy):
        """Take in the move of `step` along the line. If s . y is given as 0, H stays as it is."""
        with nogil:
            if sy > 0:
                self.add_pair(step)
            self.take_products(sy > 0)
        if sy > 0:
            self.sy[self.updates - 1][self.updates - 1] = sy

    cdef void add_pair(self, double step) noexcept nogil:
        cdef int i, j
        if self.updates == MEMORY:
            self.oldest = (self.oldest + 1) % MEMORY
            for i in range(MEMORY - 1):
                for j in range(MEMORY - 1):
                    self.sy[i][j], self.yy[i][j] = self.sy[i + 1][j + 1], self.yy[i + 1][j + 1]
        else:
            self.updates += 1
        cdef Py_ssize_t n = self.line.n
        cdef double* s = self.pair(self.updates - 1)
        rescale(s, step, self.line.direction, n)
        combine(s + n, 1, self.line.g, -1, self.line.origin_gradient, n)

    cdef void take_products(self, bint is_new) noexcept nogil:
        # Every s and y, with g and with the newest y.
        cdef Py_ssize_t n = self.line.n, first = 0, i
        cdef int age, newest = self.updates - 1
        cdef vec sums[MEMORY][4]
        cdef vec s, y, g, newest_y, sg, yg, sy, yy
        cdef const double* pair
        cdef const double* gradient = self.line.g
        cdef const double* change = self.pair(max(newest, 0)) + n
        memset(sums, 0, sizeof(sums))
        while first < n:
            for age in range(self.updates):
                pair = self.pair(age)
                sg, yg, sy, yy = sums[age][0], sums[age][1], sums[age][2], sums[age][3]
                for i in range(first // LANES, min(first + PIECE, n) // LANES):
                    s, y = load(pair + i * LANES), load(pair + n + i * LANES)
                    g, newest_y = load(gradient + i * LANES), load(change + i * LANES)
                    sg, yg = fma(s, g, sg), fma(y, g, yg)
                    sy, yy = fma(s, newest_y, sy), fma(y, newest_y, yy)
                sums[age][0], sums[age][1], sums[age][2], sums[age][3] = sg, yg, sy, yy
            first += PIECE
        for age in range(self.updates):
            self.sg[age], self.yg[age] = total(sums[age][0]), total(sums[age][1])
            if is_new:
                self.sy[age][newest] = total(sums[age][2])
                self.yy[age][newest] = self.yy[newest][age] = total(sums[age][3])

    cdef double solve(self, double* of_s, double* of_y) noexcept nogil:
        # H g = scale * (g - sum of_y[i] y_i) + sum of_s[i] s_i. Returns the scale.
        cdef int i, j, count = self.updates
        cdef double product, scale = 1
        if count:
            scale = self.sy[count - 1][count - 1] / self.yy[count - 1][count - 1]
        for i in reversed(range(count)):
            product = self.sg[i]
            for j in range(i + 1, count):
                product -= of_y[j] * self.sy[i][j]
            of_y[i] = product / self.sy[i][i]
        for i in range(count):
            product = self.yg[i]
            for j in range(count):
                product -= of_y[j] * self.yy[i][j]
            product *= scale
            for j in range(i):
                product += of_s[j] * self.sy[j][i]
            of_s[i] = of_y[i] - product / self.sy[i][i]
        return scale

    def aim(self):
        """Start the line at its point, in the direction -H g. Returns the slope there."""
        cdef double of_s[MEMORY]
        cdef double of_y[MEMORY]
        cdef double scale, slope = 0
        cdef Py_ssize_t n = self.line.n, first = 0, size
        cdef double* direction
        cdef const double* s
        cdef int age
        with nogil:
            scale = self.solve(of_s, of_y)
            while first < n:
                size, direction = min(<Py_ssize_t>PIECE, n - first), self.line.direction + first
                rescale(direction, -scale, self.line.g + first, size)
                for age in range(self.updates):
                    s = self.pair(age) + first
                    add_both(direction, -of_s[age], s, scale * of_y[age], s + n, size)
                slope += self.line.begin(first, size)
                first += PIECE
        return slope


# H is kept as scale * (L + L.T), where L is a lower triangle. L lies in the order that a pass reads
# it: by panels of PANEL rows, then by groups of LANES columns, then by row. A panel ends with the
# cache line that holds its diagonal, and is zero to the right of the diagonal.

cdef inline Py_ssize_t panel_start(Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t above = row // LINE * LINE
    return above * (above + LINE) // 2 + (row - above) // PANEL * PANEL * (above + LINE)


cdef inline Py_ssize_t place(Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return panel_start(row) + (column // LANES * PANEL + row % PANEL) * LANES + column % LANES


cdef struct Change:
    # Adds s p.T + u q.T, which is symmetric, to L + L.T.
    double* s
    double* p
    double* u
    double* q


cdef struct Rows:
    # A panel's values of s, u and g, each in every lane, and its sums of L g so far.
    vec s[PANEL]
    vec u[PANEL]
    vec g[PANEL]
    vec sums[PANEL]


cdef inline void change_and_multiply_group(
    double* group,
    Py_ssize_t row,
    Py_ssize_t column,
    bint has_diagonal,
    Rows* rows,
    Change change,
    const double* g,
    double* product,
) noexcept nogil:
    cdef vec p = load(change.p + column), q = load(change.q + column), g_here = load(g + column)
    cdef vec sums = load(product + column), value, share
    cdef int r
    for r in range(PANEL):
        value = load(group + r * LANES)
        if has_diagonal:
            # 1 to the left of the diagonal, a half on it, and 0 to the right.
            share = splat(row + r - column + 0.5) - lane_numbers()
            share = maximum(splat(0), minimum(splat(1), share))
            value = fma(share, fma(rows.s[r], p, rows.u[r] * q), value)
        else:
            value = fma(rows.s[r], p, fma(rows.u[r], q, value))
        store(group + r * LANES, value)
        rows.sums[r] = fma(value, g_here, rows.sums[r])
        sums = fma(value, rows.g[r], sums)
    store(product + column, sums)


cdef inline void change_and_multiply_panel(
    double* values, Py_ssize_t row, Change change, const double* g, double* product
) noexcept nogil:
    cdef Rows rows
    cdef Py_ssize_t group, whole = row // LINE * LINE // LANES
    cdef int r
    for r in range(PANEL):
        rows.s[r], rows.u[r] = splat(change.s[row + r]), splat(change.u[row + r])
        rows.g[r], rows.sums[r] = splat(g[row + r]), splat(0)
    for group in range(whole):
        change_and_multiply_group(values, row, group * LANES, False, &rows, change, g, product)
        values += PANEL * LANES
    for group in range(whole, whole + LINE // LANES):
        change_and_multiply_group(values, row, group * LANES, True, &rows, change, g, product)
        values += PANEL * LANES
    for r in range(PANEL):
        product[row + r] += total(rows.sums[r])


cdef struct Pass:
    double* triangle
    Py_ssize_t n
    int parts
    Change change
    const double* g
    double* products  # (parts, n)
    # Each pass starts where the last one ended, with what is still in the cache.
    bint upwards


cdef inline Py_ssize_t first_row(const Pass* work, int part) noexcept nogil:
    # Parts have about equal areas.
    return padded(<Py_ssize_t>(work.n * sqrt(part / <double>work.parts)))


cdef void change_and_multiply(void* task, Member* me) noexcept nogil:
    # Applies the change, and gives each part its share of (L + L.T) g, up to its last row.
    cdef const Pass* work = <Pass*>task
    cdef int first = work.parts * me.index // me.count
    cdef int last = work.parts * (me.index + 1) // me.count - 1
    cdef int turn, part
    cdef Py_ssize_t top, bottom, panel, row
    cdef double* product
    for turn in range(last - first + 1):
        part = last - turn if work.upwards else first + turn
        top, bottom = first_row(work, part), first_row(work, part + 1)
        product = work.products + part * work.n
        memset(product, 0, bottom * sizeof(double))
        for panel in range((bottom - top) // PANEL):
            row = bottom - (panel + 1) * PANEL if work.upwards else top + panel * PANEL
            change_and_multiply_panel(
                work.triangle + panel_start(row), row, work.change, work.g, product
            )


cdef check_triangle(Py_ssize_t values, Py_ssize_t rows):
    if values != rows * (rows + 1) // 2:
        raise ValueError(f"{values} values are not a triangle of {rows} rows.")


cdef class InverseHessian:
    """BFGS's H, in full. A change waits for the next product, so an iteration makes one pass."""

    cdef Line line
    cdef object storage
    cdef double* triangle
    cdef double scale
    cdef bint upwards
    cdef int parts
    cdef double* products
    cdef double* product  # (L + L.T) g, without the waiting change
    cdef Change waiting

    def __cinit__(self, Line line not None):
        cdef Py_ssize_t n = line.n
        self.line = line
        self.parts = 1
        while self.parts < MOST_PARTS and panel_start(n) > self.parts * <Py_ssize_t>PART:
            self.parts *= 2
        self.storage = aligned_zeros((5 + self.parts) * n + panel_start(n))
        self.product = address(self.storage)
        self.waiting = Change(
            self.product + n, self.product + 2 * n, self.product + 3 * n, self.product + 4 * n
        )
        self.products = self.product + 5 * n
        self.triangle = self.products + self.parts * n

    cdef void drop_change(self) noexcept nogil:
        memset(self.waiting.s, 0, 4 * self.line.n * sizeof(double))

    cdef void multiply(self, Team team, int threads) noexcept nogil:
        cdef Py_ssize_t n = self.line.n
        cdef int part
        self.upwards = not self.upwards
        cdef Pass work = Pass(
            self.triangle, n, self.parts, self.waiting, self.line.g, self.products, self.upwards
        )
        if team is None:
            run_alone(change_and_multiply, &work)
        else:
            team.run(change_and_multiply, &work, min(threads, self.parts))
        memset(self.product, 0, n * sizeof(double))
        for part in range(self.parts):
            combine(
                self.product, 1, self.product, 1, self.products + part * n,
                first_row(&work, part + 1),
            )
        self.drop_change()

    def reset(self, double scale):
        """Make H this multiple of the identity."""
        cdef Py_ssize_t i, n = self.line.n
        with nogil:
            self.drop_change()
            memset(self.triangle, 0, panel_start(n) * sizeof(double))
            for i in range(self.line.count):
                self.triangle[place(i, i)] = 0.5
            memcpy(self.product, self.line.g, n * sizeof(double))
        self.scale = scale

    def load(self, const double[:] lower not None):
        """Set H from its lower triangle, row after row."""
        cdef Py_ssize_t row, column, count = self.line.count, i = 0
        check_triangle(lower.shape[0], count)
        with nogil:
            self.drop_change()
            for row in range(count):
                for column in range(row + 1):
                    self.triangle[place(row, column)] = lower[i]
                    i += 1
                self.triangle[place(row, row)] /= 2
            self.multiply(None, 1)
        self.scale = 1

    def store(self, double[:] lower not None):
        """The reverse of `load`."""
        cdef Py_ssize_t row, column, count = self.line.count, i = 0
        check_triangle(lower.shape[0], count)
        with nogil:
            self.multiply(None, 1)
            for row in range(count):
                for column in range(row + 1):
                    lower[i] = self.scale * self.triangle[place(row, column)]
                    i += 1
                lower[i - 1] *= 2

    def observe(self, double step, Team team=None, int threads=1):
        """Take in the move of `step` along the line. Returns y . H y."""
        cdef Py_ssize_t n = self.line.n
        cdef double yhy
        with nogil:
            self.multiply(team, threads)
            if not 1 / LARGEST_SCALE < self.scale < LARGEST_SCALE:
                rescale(self.triangle, self.scale, self.triangle, panel_start(n))
                rescale(self.product, self.scale, self.product, n)
                self.scale = 1
            rescale(self.waiting.s, step, self.line.direction, n)
            # The direction was -H times the gradient at the origin, so u is H y.
            combine(self.waiting.u, self.scale, self.product, 1, self.line.direction, n)
            yhy = dot(self.waiting.u, self.line.g, n)
            yhy -= dot(self.waiting.u, self.line.origin_gradient, n)
        return yhy

    def change(self, double scale, double ss, double su, double uu):
        """After `observe`, make H = scale H + ss s s.T + su (s u.T + u s.T) + uu u u.T; u = H y."""
        self.scale *= scale
        ss, su, uu = ss / self.scale, su / self.scale, uu / self.scale
        combine(self.waiting.p, ss, self.waiting.s, su, self.waiting.u, self.line.n)
        combine(self.waiting.q, su, self.waiting.s, uu, self.waiting.u, self.line.n)

    def aim(self):
        """Start the line at its point, in the direction -H g. Returns the slope there."""
        cdef Py_ssize_t n = self.line.n
        cdef Change change = self.waiting
        cdef double pg = dot(change.p, self.line.g, n), qg = dot(change.q, self.line.g, n)
        rescale(self.line.direction, -self.scale, self.product, n)
        add_both(self.line.direction, -self.scale * pg, change.s, -self.scale * qg, change.u, n)
        return self.line.begin(0, n)
