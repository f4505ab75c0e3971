/* The cast: CALLERS that each make one hit, one process that makes SWEEPS, and UPDATERS that each make one update.
 * The clock moves up to TICKS times. Any one holder of a lock may be killed at any step. */

#define KEYS 2

#include "oracle.pml"
#include "table.pml"

#define mortal(steps) atomic { { steps } unless { victim == _pid }; forget(); running-- }

proctype caller() {
    LOCALS;
    mortal(stall; select(key : 1 .. KEYS); decide())
}

proctype sweeper() {
    LOCALS;
    byte sweeps;
    mortal(do :: sweeps < SWEEPS -> sweep(); sweeps++ :: else -> break od)
}

proctype updater() {
    LOCALS;
    mortal(announce())
}

/* Whatever is left must serve each key as the oracle would. */
proctype auditor() {
    LOCALS;
    byte each;
    atomic {
        for (each : 1 .. KEYS) {
            key = each;
            decide();
            forget()
        }
    }
}

init {
    byte n;
    atomic {
        rules[0] = INTERVAL(0);
        /* The first key has spent one permit or both; the second has spent one, or is new. */
        fingerprints[0] = 1;
        select(n : 1 .. BURST);
        states[0] = n; tags[0] = LIVE; truth[1].state = n;
        if
        :: fingerprints[1] = 2; states[1] = 1; tags[1] = LIVE; truth[2].state = 1
        :: skip
        fi;
        for (n : 1 .. CALLERS) { run caller(); running++ }
        do
        :: running < CALLERS + UPDATERS -> run updater(); running++
        :: else -> break
        od;
        when(SWEEPS, run sweeper(); running++)
    }
    atomic { running == 0 -> run auditor() }
}
