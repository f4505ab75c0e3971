# The interpreter's fastest call needs a method to belong to the instance's exact type. With the methods left on
# LimiterBase, `allow` takes 36 ns in place of 28.

from cpython.object cimport PyObject, PyTypeObject

from base.atomics cimport unlikely


cdef extern from "Python.h":
    const int METH_FASTCALL, METH_KEYWORDS

    ctypedef struct PyMethodDef:
        const char* ml_name
        void* ml_meth
        int ml_flags
        const char* ml_doc

    ctypedef struct PyMethodDescrObject:
        PyMethodDef* d_method

    object PyDescr_NewMethod(PyTypeObject* owner, PyMethodDef* method)


ctypedef object (*FastCall)(object self, PyObject** arguments, Py_ssize_t count, PyObject* keywords)

cdef PyMethodDef allow_method
cdef FastCall parse_and_allow


cdef object allow_by_position(object self, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    """`allow(key)` is the commonest call, so it skips Cython's general parsing of arguments."""
    if unlikely(count != 1 or keywords != NULL):
        return parse_and_allow(self, arguments, count, keywords)
    return <bint>allow(<LimiterBase>self, <object>arguments[0], ONE)


def adopt_methods(type subclass not None):
    """Make the hot methods of LimiterBase the subclass's own."""
    global allow_method, parse_and_allow
    cdef PyMethodDef* method
    if not issubclass(subclass, LimiterBase):
        raise TypeError("expected a subclass of LimiterBase")
    for name in ("allow", "hit", "peek", "allow_many", "acquire", "_try_acquire"):
        descriptor = LimiterBase.__dict__[name]
        method = (<PyMethodDescrObject*>descriptor).d_method
        if name == "allow" and method.ml_flags == METH_FASTCALL | METH_KEYWORDS:
            allow_method, parse_and_allow = method[0], <FastCall>method.ml_meth
            method = &allow_method
            method.ml_meth = <void*>allow_by_position
        setattr(subclass, name, PyDescr_NewMethod(<PyTypeObject*>subclass, method))
