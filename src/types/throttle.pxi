# A `with` or `async with` block around `acquire`. Compiled code is not interrupted by signals, so Ctrl-C cannot come
# between a place and the block that is to release it.

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_XINCREF


cdef extern from "Python.h":
    """
    static PyObject* fl_calling_frame(void) {
        PyObject* frame = (PyObject*)PyEval_GetFrame();
        return frame ? frame : Py_None;
    }
    #define fl_set_send(type, send) (((PyTypeObject*)(type))->tp_as_async->am_send = (sendfunc)(send))
    """
    const int PYGEN_RETURN
    PyObject* calling_frame "fl_calling_frame"()
    void set_send "fl_set_send"(object kind, int (*send)(PyObject*, PyObject*, PyObject**) noexcept)


@cython.final
@cython.internal
@cython.no_gc
cdef class Ready:
    """Awaiting it gives its value at once, at less cost than a coroutine's."""

    cdef object value

    def __await__(self):
        return EXHAUSTED if self.value is None else self

    def __next__(self):
        raise StopIteration(self.value)


cdef int send_ready(PyObject* ready, PyObject* sent, PyObject** result) noexcept:
    """An interpreter that uses this slot needs no StopIteration."""
    result[0] = <PyObject*>(<Ready>ready).value
    Py_XINCREF(result[0])
    return PYGEN_RETURN


set_send(Ready, send_ready)
cdef object EXHAUSTED = iter(()), NOTHING = Ready()


cdef class ThrottleBase:
    """The compiled part of Throttle, which supplies `_wait_async`, `_release_async` and `_log_failure`."""

    cdef readonly LimiterBase _limiter
    cdef readonly object _key, _cost, _timeout
    cdef dict held  # the decisions of open blocks, by the frame that entered each; None if the limiter has no places

    def __cinit__(self, LimiterBase limiter not None, key, cost, timeout):
        self._limiter, self._key, self._cost, self._timeout = limiter, key, cost, timeout
        self.held = {} if limiter.backend().places else None

    def __enter__(self):
        cdef LimiterBase limiter = self._limiter
        decision = self.try_acquire()
        if decision is None:
            decision = limiter.wait(limiter, self._key, self._cost, self._timeout)
        return self.keep(decision)

    def __exit__(self, kind, error, traceback):
        if self.held is not None and (decision := self.take()) is not None:
            try:
                self._limiter.release(decision)
            except Exception as failure:
                self._log_failure(failure)

    def __aenter__(self):
        decision = self.try_acquire()
        if decision is None:
            return self._enter_slowly()
        cdef Ready ready = Ready.__new__(Ready)
        ready.value = self.keep(decision)
        return ready

    async def _enter_slowly(self):
        return self.keep(await self._wait_async(self._limiter, self._key, self._cost, self._timeout))

    def __aexit__(self, kind, error, traceback):
        if self.held is not None and (decision := self.take()) is not None:
            return self._release_async(self._limiter, decision)
        return NOTHING

    @cython.final
    cdef inline try_acquire(self):
        if callable(self._key) or callable(self._cost):
            raise TypeError("a block has no arguments to pass to a callable key or cost; give throttle the value itself")
        return self._limiter.try_acquire(self._key, self._cost, self._timeout)

    @cython.final
    cdef inline keep(self, decision):
        if self.held is not None:
            frame = <object>calling_frame()
            with cython.critical_section(self):
                self.held.setdefault(frame, []).append(decision)
        return decision

    @cython.final
    cdef take(self):
        """A `with` statement leaves in the frame that it entered in, whichever thread or task runs that by then.

        ExitStack does not, and gets the oldest. The places that are left then lapse no sooner than their holders' own.
        """
        cdef list decisions
        cdef Py_ssize_t index = -1
        frame = <object>calling_frame()
        with cython.critical_section(self):
            if not self.held:
                return None
            if frame not in self.held:
                frame, index = next(iter(self.held)), 0
            decisions = self.held[frame]
            decision = decisions.pop(index)
            if not decisions:
                del self.held[frame]
        return decision
