"""The compiled core. The .pxd files beside this one are its nogil parts; the .pxi files are what Python sees."""

cimport owners
cimport system

if system.count_forks() != 0 or system.at_fork(owners.after_fork) != 0:
    raise MemoryError("could not register a fork handler")

include "clock.pxi"
include "arguments.pxi"
include "decision.pxi"
include "batch.pxi"
include "era.pxi"
include "ledger.pxi"
include "memory.pxi"
include "shared.pxi"
include "gate.pxi"
include "http_client.pxi"
include "http_fields.pxi"
include "http_check.pxi"
