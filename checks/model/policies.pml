/* A limiter has two policies for each of two keys, and may have a budget that they share. The names are the core's.
 *
 * CALLERS each make one hit, and one process makes SWEEPS. The clock moves up to TICKS times. With KILLS, one holder of
 * a lock may be killed at any step. With SHARER, a lock-free limiter that has only the second policy makes one hit.
 *
 * Every policy is a small bucket here, since the table treats all algorithms alike. */

#define CHECK_ALL_FIRST 1
#define LOCK_BOTH 2
#define LOCK_ONCE 3
#define UNLOCK_ONCE 4
#define RELEASE_FIRST 5
#define SHARDS_AGAIN 6
#define LOOK_AGAIN 7
#define KEEP_DECIDING 8
#define KEEP_SIBLINGS 9
#define DECIDING_NOT_COUNTED 10

#define TICK 1
#define BURST 2
#include "common.pml"
#include "processes.pml"

/* Each key has two slots, and the budget's comes last. A slot's number stands for its fingerprint. */
#define KEYS 2
#define SHARED (2 * KEYS)
#define POLICIES (2 + GLOBAL)
#define slot_of(policy) ((policy) == 2 -> SHARED : 2 * key + (policy))
#define interval_of(slot) ((slot) % 2 -> 2 : 1)
#define key_of(policy) ((policy) == 2)
#define each_policy for (policy : 0 .. POLICIES - 1)

/* BUDGET says where the budget lies, seen from the first key, and is the index of that key's shard. The budget and the
 * second key are in shard 1. */
#define LATER_SHARD 0
#define SAME_SHARD 1
#define EARLIER_SHARD 2
#define NO_BUDGET 3
#define GLOBAL (BUDGET != NO_BUDGET)
#define shard_of(slot) (GLOBAL && (slot) < 2 -> BUDGET : 1)

byte states[SHARED + 1], locks[3], arena_lock;
bool present[SHARED + 1], live[SHARED + 1];

/* The oracle has a bucket for each slot, and charges all of a hit's or none. */
byte truth[SHARED + 1];

/* A view is MISSING, FOUND, or STALE if its slot lies in a region that has been replaced. */
#define MISSING 0
#define FOUND 1
#define STALE 2

#define LOCALS \
    byte key, shard, now, policy, i, idle_slots, dropped, views[3], seen[3], which; \
    bool caller, entered, decided, refuses, is_full, ready, deciding, replaced[2]

inline forget_attempt() {
    d_step {
        for (i : 0 .. 2) { views[i] = 0; seen[i] = 0 }
        now = 0; policy = 0; i = 0; idle_slots = 0; dropped = 0; which = 0; entered = 0; refuses = 0; is_full = 0;
        shard = 0; ready = 0; deciding = 0; replaced[0] = 0; replaced[1] = 0
    }
}

inline forget() { forget_attempt(); key = 0; caller = 0; decided = 0 }

#define release(word) assert(word == _pid); word = 0 /* No one frees the lock of another. */

#define freeze(at) when(live[at], stall; live[at] = false)

/* sizing.pxd and rebuild.pxd */

#define is_idle(slot) (!present[slot] || states[slot] <= now)
#define is_deciding (deciding && with(KEEP_DECIDING) && (i / 2 == key || i == SHARED))
#define is_wanted (is_deciding || with(KEEP_SIBLINGS) && i != SHARED && !is_idle(i ^ 1))
#define is_counted (!is_deciding || !with(DECIDING_NOT_COUNTED))

inline take_survey() {
    for (i : 0 .. SHARED) {
        if
        :: shard_of(i) == shard && present[i] && is_idle(i) ->
            freeze(i);
            when(is_idle(i) && is_wanted && is_counted, idle_slots++)
        :: else
        fi
    }
}

/* The copy is private until it is published, so `dropped` takes effect then. */
inline rebuild() {
    acquire(arena_lock);
    take_survey();
    for (i : 0 .. SHARED) {
        if
        :: shard_of(i) == shard && present[i] ->
            freeze(i);
            if
            :: !is_idle(i) || is_wanted && !is_counted
            :: is_idle(i) && is_wanted && is_counted && idle_slots -> idle_slots--
            :: else -> dropped = dropped | 1 << i
            fi
        :: else
        fi
    }
    stall;
    d_step {
        for (i : 0 .. SHARED) { when(dropped >> i & 1, present[i] = false; states[i] = 0) }
        dropped = 0; idle_slots = 0; i = 0
    }
    release(arena_lock)
}

/* locked_keys.pxd */

#define own_shard shard_of(2 * key)
#define last_shard (GLOBAL && with(LOCK_BOTH) -> shard_of(SHARED) : own_shard)
#define first_shard (caller -> MIN(own_shard, last_shard) : own_shard)

inline lock_one() {
    if
    :: caller -> acquire(locks[shard]); entered = true
    :: else -> acquire_if_free(locks[shard], entered)
    fi
}

inline lock() {
    shard = first_shard; lock_one();
    if
    :: entered && (own_shard != last_shard || !with(LOCK_ONCE)) ->
        shard = own_shard + last_shard - first_shard; lock_one();
        when(!entered && with(RELEASE_FIRST), stall; release(locks[first_shard]))
    :: else
    fi
}

inline unlock() {
    release(locks[own_shard]);
    when(own_shard != last_shard || !with(UNLOCK_ONCE), stall; release(locks[last_shard]))
}

inline look() {
    each_policy {
        freeze(slot_of(policy));
        views[policy] = (present[slot_of(policy)] -> (replaced[key_of(policy)] -> STALE : FOUND) : MISSING);
        seen[policy] = states[slot_of(policy)]
    }
}

inline make_room() {
    shard = (which -> shard_of(SHARED) : own_shard);
    rebuild();
    each_policy { when(views[policy] && shard_of(slot_of(policy)) == shard, views[policy] = STALE) }
    when(!with(SHARDS_AGAIN) && own_shard == shard_of(SHARED), replaced[1 - which] = true);
    when(with(LOOK_AGAIN), look())
}

inline insert() {
    each_policy {
        if
        :: key_of(policy) == which && views[policy] == MISSING ->
            stall;
            views[policy] = (replaced[which] -> STALE : FOUND);
            when(!replaced[which], present[slot_of(policy)] = true; states[slot_of(policy)] = 0)
        :: else
        fi
    }
}

#define missing_slots (which -> views[2] == MISSING : views[0] == MISSING || views[1] == MISSING)

/* A shard may have room, or need a rebuild, or be full. The budget gets its slot first, and always. */
inline reserve_slots() {
    which = GLOBAL;
    do
    :: if
        :: missing_slots -> insert()
        :: missing_slots -> make_room(); insert()
        :: missing_slots && !which -> is_full = true
        :: else
        fi;
        when(!which, break);
        which--
    od
}

/* A log that needs a block may cause one more rebuild, when all the slots are there. */
inline reserve_blocks() {
    if
    :: running -> select(which : 0 .. GLOBAL); make_room()
    :: skip
    fi
}

/* locked_path.pxd and fast_path.pxd */

#define truth_fits(slot) fits(truth[slot], now, interval_of(slot))
#define oracle_admits (truth_fits(2 * key) && truth_fits(2 * key + 1) && (!GLOBAL || truth_fits(SHARED)))

inline charge() {
    stall;
    when(views[policy] == FOUND, states[slot_of(policy)] = charged(seen[policy], now, interval_of(slot_of(policy))))
}

inline admitted() {
    d_step {
        assert(oracle_admits); /* Nothing goes over any limit. */
        each_policy { i = slot_of(policy); truth[i] = charged(truth[i], now, interval_of(i)) }
        decided = true
    }
}

inline judge() {
    look();
    each_policy {
        refuses = refuses || !fits(seen[policy], now, interval_of(slot_of(policy)));
        when(!refuses && views[policy] && !with(CHECK_ALL_FIRST), charge())
    }
    if
    :: refuses -> assert(victim || !oracle_admits); decided = true /* Nothing that fits is refused. */
    :: !refuses && caller ->
        deciding = true;
        reserve_slots();
        when(!is_full, reserve_blocks());
        /* A key that owes anything has all its slots, unless another limiter made the debt. */
        assert(!is_full || SHARER || truth[2 * key] <= now && truth[2 * key + 1] <= now);
        ready = !is_full; decided = is_full
    :: !refuses && !caller -> /* This is `is_ready`. */
        if
        :: views[0] && views[1] && (!GLOBAL || views[2]) -> ready = true
        :: !GLOBAL && missing_slots -> insert(); ready = true
        :: !views[0] || !views[1] || GLOBAL && !views[2]
        fi
    fi;
    when(ready, each_policy { charge() }; admitted());
    unlock()
}

inline decide() {
    do
    :: lock();
        when(entered, read_clock(now); judge());
        forget_attempt();
        when(decided, break);
        caller = true
    od
}

proctype hitter() {
    LOCALS;
    mortal(stall; select(key : 0 .. KEYS - 1); decide())
}

/* A sweep gives up where this one waits, which is the same as coming later. */
proctype sweeper() {
    LOCALS;
    byte sweeps;
    mortal(
        do
        :: sweeps < SWEEPS ->
            select(key : 0 .. KEYS - 1);
            shard = own_shard;
            acquire(locks[shard]); read_clock(now); rebuild(); release(locks[shard]);
            forget(); sweeps++
        :: else -> break
        od
    )
}

/* The counter's model has this caller's steps. Here it is only a swap that lands on a live cell. */
proctype sharer() {
    LOCALS;
    atomic {
        read_clock(now);
        select(key : 0 .. KEYS - 1);
        i = 2 * key + 1;
        when(live[i] && fits(states[i], now, 2),
             states[i] = charged(states[i], now, 2); truth[i] = charged(truth[i], now, 2));
        forget(); running--
    }
}

/* Every slot must owe what the oracle does, or after a kill no less. Every lock must be free or a dead holder's. */
inline audit() {
    for (n : 0 .. SHARED) {
        assert(MAX(states[n], clock) >= truth[n]);
        assert(MAX(states[n], clock) == MAX(truth[n], clock) || victim)
    }
    for (n : 0 .. 2) { assert(!locks[n] || locks[n] == victim) }
}

inline start_with(at, state) { present[at] = true; states[at] = state; truth[at] = state; live[at] = SHARER && at % 2 }

init {
    byte n;
    atomic {
        /* The first key owes under both policies. The second is new, or owes under only one. */
        start_with(0, 1);
        select(n : 1 .. 3);
        start_with(1, n);
        if
        :: start_with(2, 0); start_with(3, 2)
        :: skip
        fi;
        if
        :: GLOBAL -> start_with(SHARED, 1)
        :: skip
        fi;
        for (n : 1 .. CALLERS) { run hitter(); running++ }
        when(SWEEPS, run sweeper(); running++);
        when(SHARER, run sharer(); running++)
    }
    atomic { running == 0 -> audit() }
}
