import time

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
    """The part of a ManualClock that is read without the GIL."""

    cdef uint64_t ns

    @property
    def now_ns(self):
        """Unix time in nanoseconds."""
        return atomics.load(&self.ns)

    def _set(self, uint64_t ns):
        atomics.store(&self.ns, ns)
