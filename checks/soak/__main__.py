"""python -m checks.soak SECONDS [STORE ...]: steady traffic on each store, in its own process, must leak nothing."""

import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import fastlimit
from checks.soak import gauges
from checks.soak.traffic import Traffic

SAMPLES = 50
MIN_ROUNDS = 500  # so that one object lost in each round shows above every gauge's noise


@contextmanager
def memory():
    yield fastlimit.MemoryStore, gauges.of_tables


@contextmanager
def shared():
    with tempfile.TemporaryDirectory() as directory:
        yield (
            partial(fastlimit.SharedStore, directory),
            lambda limiters: gauges.of_tables(limiters) | gauges.of_directory(directory),
        )


@contextmanager
def redis():
    from tests.redis.servers import Server

    with Server() as server:
        yield partial(fastlimit.RedisStore, server.url, timeout=20), lambda _: gauges.of_server(server.client)


STORES = {"memory": memory, "shared": shared, "redis": redis}


def soak(seconds, store):
    """Returns whether the store passed."""
    warnings.simplefilter("error")
    with STORES[store]() as (new_store, of_store), closing(Traffic(new_store)) as traffic:
        start, early, late, noise = time.monotonic(), {}, {}, {}
        for sample in range(SAMPLES):
            while time.monotonic() - start < seconds * (sample + 1) / SAMPLES:
                traffic.round()
            readings = gauges.of_process(traffic.limiters) | of_store(traffic.limiters)
            # Tables swell and shrink. Only a leak lifts the last fifth's lowest reading over the second's highest.
            fifth = sample * 5 // SAMPLES + 1
            for name, (reading, noise[name]) in readings.items():
                if fifth == 2:
                    early[name] = max(early.get(name, reading), reading)
                elif fifth == 5:
                    late[name] = min(late.get(name, reading), reading)

    leaks = [name for name in early if late[name] > early[name] + noise[name]]
    enough = traffic.rounds >= MIN_ROUNDS
    lines = [f"  {name:14}{early[name]:9} ->{late[name]:9}{'  LEAK' * (name in leaks)}" for name in early]
    print(f"{store}: {traffic.rounds} rounds{', TOO FEW to judge' * (not enough)}", *lines, sep="\n", flush=True)
    return enough and not leaks


def main(seconds, *stores):
    stores = stores or STORES
    with ProcessPoolExecutor(len(stores)) as pool:
        return all(list(pool.map(partial(soak, float(seconds)), stores)))


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
