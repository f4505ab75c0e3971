"""What a leak would raise. Each gauge gives (reading, how far that may rise by chance)."""

import ctypes
import gc
import os
import re
import sys
from pathlib import Path

from checks.soak.traffic import REGULAR
from fastlimit import Decision, Limiter

KIB = 1024


class MallocInfo(ctypes.Structure):  # glibc's mallinfo2
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


mallinfo2 = ctypes.CDLL(None).mallinfo2
mallinfo2.restype = MallocInfo


def of_process(limiters):
    gc.collect()
    sys._clear_internal_caches() if sys.version_info >= (3, 13) else sys._clear_type_cache()
    status = Path("/proc/self/status").read_text()
    # A reference that leaks to one of these allocates nothing, so no other gauge would show it.
    lasting = [REGULAR, True, False, None, Decision, Limiter, *limiters, *(limiter._backend for limiter in limiters)]
    return {
        "malloc KiB": (mallinfo2().in_use // KIB, 64),
        # These two step up when a table or the heap reaches a new peak, so their margins are wide.
        "resident KiB": (int(re.search(r"RssAnon:\s*(\d+)", status)[1]), 2048),
        "mapped KiB": (int(re.search(r"VmSize:\s*(\d+)", status)[1]), 4096),  # neighbouring mappings count as one
        "Python blocks": (sys.getallocatedblocks(), 100),
        "references": (sum(map(sys.getrefcount, lasting)), 50),
        "descriptors": (len(os.listdir("/proc/self/fd")), 0),
        "mappings": (len(Path("/proc/self/maps").read_text().splitlines()), 4),
        "threads": (len(os.listdir("/proc/self/task")), 0),
    }


def of_tables(limiters):
    stats = [limiter.stats() for limiter in limiters]
    return {
        "keys": (sum(each.keys for each in stats), 500),
        "table KiB": (sum(each.bytes for each in stats) // KIB, 256),
    }


def of_directory(directory):
    files = list(Path(directory).iterdir())
    return {"files": (len(files), 0), "disk KiB": (sum(file.stat().st_blocks * 512 for file in files) // KIB, 512)}


def of_server(client):
    info = client.info()
    return {
        "connections": (info["connected_clients"], 0),
        "keys": (client.dbsize(), 200),
        "server KiB": (info["used_memory"] // KIB, 256),
    }
