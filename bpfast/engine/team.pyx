"""Threads that live for one long call, and the barrier at which they meet."""

from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_start_new_thread,
)
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free

from bpfast.engine.simd cimport (
    FLUSH_DENORMALS,
    atomic_get,
    atomic_swap,
    get_float_mode,
    relax,
    set_float_mode,
)

cdef extern from *:
    """
    /* threadpoolctl finds this library by the symbol, and keeps its limit there. */
    Py_EXPORTED_SYMBOL int bpfast_thread_limit = 0;
    """
    int bpfast_thread_limit

# About 0.1 ms of spinning: longer than Python takes between epochs, and than a wake-up.
cdef enum:
    SPINS = 6000

cdef int forks = 0


def count_fork():
    global forks
    forks += 1


def thread_limit():
    """The limit set through threadpoolctl, or 0 where there is none."""
    return bpfast_thread_limit


def set_thread_limit(int limit):
    global bpfast_thread_limit
    bpfast_thread_limit = limit


cdef void wait_until(Seat* seat, const int64_t* counter, int64_t value) noexcept nogil:
    cdef int spins = 0
    while atomic_get(counter) < value:
        if spins < SPINS:
            spins += 1
            relax()
            continue
        atomic_swap(&seat.asleep, 1)
        # Whoever clears the flag rings the bell once, and that ring must be taken.
        if atomic_get(counter) < value or not atomic_swap(&seat.asleep, 0):
            PyThread_acquire_lock(seat.bell, WAIT_LOCK)


cdef inline void wake(Seat* seat) noexcept nogil:
    if atomic_get(&seat.asleep) and atomic_swap(&seat.asleep, 0):
        PyThread_release_lock(seat.bell)


cdef void barrier(Member* me) noexcept nogil:
    # Each thread raises its own counter and watches the others': one cache-line transfer.
    cdef int other
    if me.count == 1:
        return
    me.round += 1
    atomic_swap(&me.seats[me.index].round, me.round)
    for other in range(me.count):
        wait_until(&me.seats[me.index], &me.seats[other].round, me.round)
    for other in range(me.count):
        wake(&me.seats[other])


cdef void perform(Job job, void* task, Member* me) noexcept nogil:
    # Adam's moments decay into denormals, which cost a hundred cycles each.
    cdef uint64_t mode = get_float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    job(task, me)
    set_float_mode(mode)
    barrier(me)


cdef void run_alone(Job job, void* task) noexcept nogil:
    cdef Member me = Member(NULL, 0, 1, 0)
    perform(job, task, &me)


cdef void serve(void* argument) noexcept nogil:
    cdef Seat* seat = <Seat*>argument
    cdef Member me
    cdef int64_t ticket = 0
    while True:
        ticket += 1
        wait_until(seat, &seat.ticket, ticket)
        if seat.job == NULL:
            PyThread_release_lock(seat.gone)
            return
        me = seat.member
        perform(seat.job, seat.task, &me)


cdef void hand(Seat* seat, Job job, void* task) noexcept nogil:
    seat.job = job
    seat.task = task
    atomic_swap(&seat.ticket, seat.ticket + 1)
    wake(seat)


cdef void wait_for_exit(Seat* seat) noexcept nogil:
    # A thread that is awake leaves at once, and sleeping would cost a wake-up.
    cdef int _
    for _ in range(SPINS // 16):
        if PyThread_acquire_lock(seat.gone, NOWAIT_LOCK):
            return
        relax()
    PyThread_acquire_lock(seat.gone, WAIT_LOCK)


cdef PyThread_type_lock held_lock() except NULL:
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if lock == NULL:
        raise MemoryError("Could not allocate a lock.")
    PyThread_acquire_lock(lock, WAIT_LOCK)
    return lock


cdef class Team:
    """Up to `size` threads, the caller among them. The others start when first needed."""

    def __cinit__(self, int size):
        cdef int index
        if size < 1:
            raise ValueError(f"A team needs at least 1 thread, not {size}.")
        self.seats = <Seat*>calloc(size, sizeof(Seat))
        if self.seats == NULL:
            raise MemoryError(f"Could not allocate a team of {size} threads.")
        self.size = size
        self.started = 1
        for index in range(size):
            self.seats[index].bell = held_lock()
            self.seats[index].gone = held_lock()

    cdef void forget_if_forked(self) noexcept nogil:
        # A child process has a copy of the team, and none of its threads.
        cdef int index
        if self.forks != forks:
            self.forks, self.started = forks, 1
            for index in range(self.size):
                self.seats[index].asleep = 0

    cdef int hire(self, int count) noexcept nogil:
        # Returns how many threads there are to work with: the system may refuse some.
        self.forget_if_forked()
        while self.started < min(count, self.size):
            self.seats[self.started].ticket = 0
            with gil:
                if <long>PyThread_start_new_thread(serve, &self.seats[self.started]) == -1:
                    break
            self.started += 1
        return max(1, min(count, self.started))

    cdef void run(self, Job job, void* task, int count) noexcept nogil:
        cdef Member me = Member(self.seats, 0, self.hire(count), self.round)
        cdef int index
        for index in range(1, me.count):
            self.seats[index].member = Member(self.seats, index, me.count, me.round)
            hand(&self.seats[index], job, task)
        perform(job, task, &me)
        self.round = me.round

    cdef void dismiss(self) noexcept nogil:
        cdef int index
        self.forget_if_forked()
        for index in range(1, self.started):
            hand(&self.seats[index], NULL, NULL)
        for index in range(1, self.started):
            wait_for_exit(&self.seats[index])
        self.started = 1

    def close(self):
        """End the threads."""
        self.dismiss()

    def __dealloc__(self):
        cdef int index
        self.dismiss()
        for index in range(self.size):
            if self.seats[index].bell != NULL:
                PyThread_free_lock(self.seats[index].bell)
            if self.seats[index].gone != NULL:
                PyThread_free_lock(self.seats[index].gone)
        free(self.seats)
