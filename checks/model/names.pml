/* Calls with two named keys, which lie in two shards in either order, and a pause. The names are the core's.
 *
 * CALLERS each make one hit, as a user in one shard and an organisation in the other. One process pauses the first
 * shard's key. With SHARER, a lock-free limiter that has only that key's policy makes two hits. With KILLS, one holder
 * of a lock may be killed at any step. The clock stands still, so a count never falls and the pause never ends. */

#define LOCK_ORDER 1
#define RELEASE_ON_FAILURE 2
#define FREEZE_TO_PAUSE 3
#define NO_THAW_WHILE_HELD 4
#define HOLD_LAST 5

#define TICK 1
#define TICKS 0
#define LIMIT 2
#include "common.pml"
#include "processes.pml"

/* Each shard has one key, with a counter. Only the first can be paused, and only its cell is ever live. */
byte locks[2], counts[2], admitted[2];
bool live, held_until, hold;

#define LOCALS byte first, seen; bool caller, entered, decided, is_paused, thaws

inline forget() { first = 0; seen = 0; caller = 0; entered = 0; decided = 0; is_paused = 0; thaws = 0 }

#define release(word) stall; assert(word == _pid); word = 0

/* locked_keys.pxd: a caller that would wait goes by the shards' order, and one that would not by its keys'. */
inline lock() {
    if
    :: caller ->
        seen = (with(LOCK_ORDER) -> 0 : first);
        acquire(locks[seen]); acquire(locks[1 - seen]); entered = true
    :: else ->
        acquire_if_free(locks[first], entered);
        if
        :: entered -> acquire_if_free(locks[1 - first], entered); when(!entered && with(RELEASE_ON_FAILURE), release(locks[first]))
        :: else
        fi
    fi
}

/* Once a hold shows, whether or not its maker lives to return, no hit passes. */
#define charge(key) assert(key || !hold); counts[key]++; admitted[key]++; assert(admitted[key] <= LIMIT)

inline look() { stall; live = false; is_paused = held_until && hold }

proctype hitter() {
    LOCALS;
    mortal(
        stall; select(first : 0 .. 1);
        do
        :: lock(); when(entered, break); caller = true
        od;
        look();
        when(!is_paused && counts[0] < LIMIT && counts[1] < LIMIT, stall; charge(first); stall; charge(1 - first));
        release(locks[first]); release(locks[1 - first])
    )
}

/* holds.pxd */
proctype pauser() {
    LOCALS;
    mortal(
        acquire(locks[0]);
        when(!with(HOLD_LAST), stall; hold = true);
        stall; held_until = true;
        when(with(FREEZE_TO_PAUSE), stall; live = false);
        stall; hold = true;
        release(locks[0])
    )
}

/* fast_path.pxd: it swaps a live cell, and never looks for a hold. Otherwise it locks, and thaws the cell on leaving. */
proctype sharer() {
    LOCALS;
    byte hits;
    mortal(
        do
        :: hits < 2 ->
            stall; seen = counts[0]; thaws = live;
            stall;
            if
            :: thaws && live && seen == counts[0] -> when(seen < LIMIT, charge(0))
            :: else ->
                acquire(locks[0]); look();
                when(!is_paused && counts[0] < LIMIT, stall; charge(0));
                when(!is_paused || !with(NO_THAW_WHILE_HELD), stall; live = true);
                release(locks[0])
            fi;
            forget(); hits++
        :: else -> break
        od
    )
}

init {
    byte n;
    atomic {
        live = SHARER;
        for (n : 1 .. CALLERS) { run hitter(); running++ }
        run pauser(); running++;
        when(SHARER, run sharer(); running++)
    }
    atomic { running == 0 -> for (n : 0 .. 1) { assert(!locks[n] || locks[n] == victim) } }
}
