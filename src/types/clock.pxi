import time

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport uint64_t

from base cimport atomics, system, uptime


cdef bint os_trusts_ticks():
    try:
        with open("/sys/devices/system/clocksource/clocksource0/current_clocksource", "rb") as source:
            return source.read().strip() == b"tsc"
    except OSError:
        return False


uptime.ticker().trusted = os_trusts_ticks()
cdef uint64_t EPOCH = time.time_ns()
EPOCH -= system.uptime_ns()  # may wrap, and wraps back when added


def uptime_ns() -> int:
    """The default clock before its offset to Unix time."""
    return uptime.read(True)


def now_ns() -> int:
    """The default clock."""
    return uptime.read(True) + EPOCH


cdef class ManualClockBase:
    """The part of a ManualClock that is read without the GIL, and that moves it."""

    cdef uint64_t ns
    cdef readonly dict _alarms  # what to call once the time reaches a value
    cdef object check_step

    def __cinit__(self):
        self._alarms = {}

    def __init__(self, check_step):
        """`check_step(seconds, ns, now_ns)` returns the nanoseconds to advance by, or raises."""
        self.check_step = check_step

    @property
    def now_ns(self):
        """Unix time in nanoseconds."""
        return atomics.load(&self.ns)

    def advance(self, seconds=0, *, ns=0):
        """Move forward by `seconds`, rounded to the nearest nanosecond, plus `ns`, and wake whoever is due."""
        cdef uint64_t now
        cdef long long step
        cdef int overflow
        while True:
            now, step = atomics.load(&self.ns), -1
            if type(ns) is int and type(seconds) is int and not seconds:
                step = PyLong_AsLongLongAndOverflow(ns, &overflow)
            if step < 0 or (now + step) >> 63:
                step = self.check_step(seconds, ns, now)
            if atomics.compare_and_swap(&self.ns, now, now + step):
                break
        self.ring()

    @cython.final
    cdef int ring(self) except -1:
        if self._alarms:
            for wake, due in self._alarms.copy().items():
                if due <= atomics.load(&self.ns):
                    wake()
        return 0
