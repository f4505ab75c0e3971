/* One shard holds the token buckets of two keys. The steps and the names are the core's.
 *
 * CALLERS each make one hit or peek, one process makes SWEEPS, and UPDATERS each make one update. The clock moves up
 * to TICKS times. With KILLS, one holder of a lock may be killed at any step. With OTHER, the first caller has a
 * limiter of its own on the same record. */

#define GENERATION_TAG 1
#define SALT_OF_UPDATES 2
#define SALT_OF_COUNT 3
#define RATE_WORD 4
#define FREEZE_TO_LOOK 5
#define FREEZE_TO_COPY 6
#define FREEZE_TO_CONVERT 7
#define SECOND_IDLE_CHECK 8
#define CLOCK_UNDER_LOCK 9
#define SECOND_READING 10
#define NEEDS_CARE 11
#define LATEST_AT_REBUILD 12
#define LATEST_AT_CATCH_UP 13
#define SINCE_CHECK 14
#define SINCE_AFTER_PUBLISHING 15
#define CURRENT_WITH_NO_LOCK 16
#define CURRENT_UNDER_LOCK 17
#define REGION_VERSION 18
#define SPARE_RULES 19
#define CONVERTED_CHECK 20
#define CONVERT_ALL 21
#define REPLAY 22
#define KNOWN_BEFORE_CLOCK 23
#define FOREIGN_IN_BATCH 24
#define FREEZE_BEFORE_CLOCK 25

/* OTHER is 0 or one of these. */
#define SLOWER 1 /* The other limiter has half the count. */
#define LOCKING 2 /* It has more policies, so it always locks and never thaws. */

#define KEYS 2
#define BURST (OTHER == SLOWER -> 3 : 2)
#define TICK 2 /* Half a token must be a whole time. */
#define INTERVAL(updates) (TICK << (updates)) /* Each update halves the rate. */
#define NONE 9
#define NEVER 255

#include "common.pml"
#include "processes.pml"

#define converted(full_at, since, old, new) \
    ((full_at) > (since) -> (since) + (((full_at) - (since)) * (new) + (old) - 1) / (old) : (full_at))

/* The oracle is one bucket for each key, which serves a caller at a time. */

typedef Truth {
    byte state, rate, updates;
    byte last /* This is the time of the last admission or conversion. */
}

Truth truth[KEYS + 1];
byte began[UPDATERS + 1];

inline copy(to, from) { to.state = from.state; to.rate = from.rate; to.updates = from.updates; to.last = from.last }

/* A caller whose reading is older than the key's last event takes effect at that event, which was during its call. */
inline bring_up(bucket) {
    do
    :: bucket.updates < version ->
        bucket.updates++;
        assert(bucket.last <= began[bucket.updates]); /* No decision on the old numbers is later than the update. */
        bucket.last = began[bucket.updates];
        bucket.state = converted(bucket.state, bucket.last, bucket.rate, INTERVAL(bucket.updates));
        bucket.rate = INTERVAL(bucket.updates)
    :: else -> break
    od;
    assert(bucket.updates == version);
    bucket.last = MAX(bucket.last, now);
    bucket.state = converted(bucket.state, bucket.last, bucket.rate, interval);
    bucket.rate = interval
}

inline admitted(recorded) {
    d_step {
        bring_up(truth[key]);
        assert(fits(truth[key].state, truth[key].last, interval)); /* Nothing goes over the limit. */
        truth[key].state = charged(truth[key].state, truth[key].last, interval);
        assert(recorded == truth[key].state); /* Nothing is forgiven, or counted twice. */
        decided = true
    }
}

/* `bucket` is the truth as it was when the caller read the state. */
inline refused(bucket) {
    d_step {
        bring_up(bucket);
        assert(!fits(bucket.state, bucket.last, interval)); /* Nothing that fits is refused. */
        decided = true
    }
}

/* The table has two regions of KEYS slots, which rebuilds use in turn. A frozen cell's tag is 0. */

byte fingerprints[2 * KEYS], words[2 * KEYS], states[2 * KEYS];
short tags[2 * KEYS];
byte view_region, view_generation, generations, lock, update_lock, header_version;
byte region_version, latest, journal_slot = NONE, journal_word, journal_state; /* They are the published region's. */

typedef Numbers { byte version, updates, since, rate }
Numbers numbers[2];

/* Each limiter has two sets of rules. */
typedef Rule { byte rate, updates, since }
Rule rules[4];
byte table_known[2];

#define rule rules[2 * limiter + (known & 1)]
#define rule_word (rule.rate + rule.updates % 2)
#define rate_in(at) (words[at] & ~1)
#define salt (with(SALT_OF_UPDATES) * rule.updates + 4 * with(SALT_OF_COUNT) * (rule.rate > INTERVAL(rule.updates)))
#define live_bits(of) (1 + salt + 8 * with(GENERATION_TAG) * (of))
#define is_lock_free (!limiter || OTHER != LOCKING)
#define is_current (header_version == known >> 1)
#define numbers_in(of) \
    (numbers[0].version > (of) || numbers[1].version > (of) \
     -> numbers[0].version > (of) : numbers[1].updates > numbers[0].updates)
#define each_slot(region) for (i : (region) * KEYS .. (region) * KEYS + KEYS - 1)

/* Only an update changes the rules and the version. */
#define stall_for_update (!UPDATERS || stall)

#define LOCALS \
    byte key, reading, now, region, generation, slot, known, version, seen, interval, i, fresh, since; \
    short live, seen_tag; \
    bool fenced, kept, decided, entered, caller; \
    Truth then

/* Clearing what is no longer needed merges states that differ only there. */
inline forget_attempt() {
    now = 0; region = 0; generation = 0; slot = 0; known = 0; version = 0; seen = 0; interval = 0; live = 0;
    seen_tag = 0; fenced = 0; entered = 0; then.state = 0; then.rate = 0; then.updates = 0; then.last = 0
}

inline forget() {
    d_step { forget_attempt(); key = 0; reading = 0; i = 0; fresh = 0; since = 0; kept = 0; decided = 0; caller = 0 }
}

/* journal.pxd and locks.pxd */

inline replay() {
    if
    :: journal_slot != NONE ->
        stall; words[journal_slot] = journal_word;
        stall; states[journal_slot] = journal_state; tags[journal_slot] = 0;
        stall; journal_slot = NONE; journal_word = 0; journal_state = 0
    :: else
    fi
}

#define begin_commit(at, word, state) journal_word = word; journal_state = state; journal_slot = at

inline lock_shard() { acquire(lock); when(with(REPLAY), replay()) }

/* counter.pxd and shards.pxd */

inline freeze(at) { when(tags[at], stall; tags[at] = 0) }

inline thaw() { when(words[slot] == rule_word || !with(RATE_WORD), stall; tags[slot] = live_bits(view_generation)) }

inline probe(within, wanted, locked) {
    slot = (within == NONE -> NONE : within * KEYS);
    do
    :: slot == NONE -> break
    :: else ->
        locked || stall;
        when(fingerprints[slot] == wanted, break);
        slot = (fingerprints[slot] && (slot + 1) % KEYS -> slot + 1 : NONE)
    od
}

/* update.pxd */

inline start_numbers() {
    i = numbers_in(header_version);
    if
    :: numbers[i].since == NEVER ->
        read_clock(since);
        numbers[i].since = since; began[numbers[i].updates] = since; since = 0
    :: else
    fi
}

#define spare (with(SPARE_RULES) -> 1 - (table_known[limiter] & 1) : table_known[limiter] & 1)

inline adopt() {
    if
    :: UPDATERS && header_version != table_known[limiter] >> 1 ->
        start_numbers();
        stall; rules[2 * limiter + spare].rate = numbers[i].rate;
        stall; rules[2 * limiter + spare].since = numbers[i].since;
        rules[2 * limiter + spare].updates = numbers[i].updates;
        stall; table_known[limiter] = header_version << 1 | spare;
        i = 0
    :: else
    fi
}

inline refresh() {
    stall_for_update;
    when(header_version != table_known[limiter] >> 1, acquire(update_lock); adopt(); update_lock = 0)
}

#define new numbers[numbers_in(version)]

inline convert() {
    when(with(FREEZE_TO_CONVERT), freeze(i));
    if
    :: words[i] % 2 != new.updates % 2 || !with(CONVERTED_CHECK) ->
        seen = (words[i] % 2 == new.updates % 2 -> new.rate / 2 : rate_in(i)); /* The old period is the record's. */
        seen = converted(states[i], new.since, seen, new.rate);
        begin_commit(i, new.rate + new.updates % 2, seen);
        seen = 0;
        replay()
    :: else
    fi
}

inline catch_up() {
    if
    :: view_region != NONE && region_version != version ->
        each_slot(view_region) { when(fingerprints[i] && new.version == version, since = new.since; convert()) }
        when(with(LATEST_AT_CATCH_UP), latest = MAX(latest, since));
        i = 0; since = 0;
        region_version = version
    :: else
    fi
}

inline prepare_version() {
    for (i : 0 .. 1) {
        when(numbers[i].version > header_version, stall; numbers[i].updates = 0; numbers[i].version = 0)
    }
    i = 0;
    when(with(CONVERT_ALL), lock_shard(); catch_up(); lock = 0)
}

#define staged numbers[(version + 1) % 2]

inline stage() {
    stall; staged.version = version + 1;
    stall; staged.updates = version + 1; staged.rate = INTERVAL(version + 1); staged.since = NEVER;
    when(!with(SINCE_AFTER_PUBLISHING), staged.since = clock; began[version + 1] = clock)
}

inline announce() {
    acquire(update_lock);
    adopt();
    version = header_version;
    prepare_version();
    stage();
    stall; header_version++;
    adopt();
    update_lock = 0
}

/* sizing.pxd, rebuild.pxd and sweep.pxd */

/* A state only rises, so one that is not idle now would be found so after a stall too. */
inline freeze_if_idle() {
    when(fingerprints[i] && states[i] > now, kept = true);
    when(fingerprints[i] && states[i] <= now, freeze(i); kept = kept || states[i] > now && with(SECOND_IDLE_CHECK))
}

/* It goes backwards, so that keys trade places, as they do when the capacity changes. */
inline copy_slots() {
    i = view_region * KEYS + KEYS;
    slot = fresh * KEYS;
    do
    :: i > view_region * KEYS ->
        i--;
        when(with(FREEZE_TO_COPY), freeze(i));
        if
        :: fingerprints[i] && states[i] > now ->
            stall; fingerprints[slot] = fingerprints[i]; words[slot] = words[i]; states[slot] = states[i];
            slot++
        :: else
        fi
    :: else -> break
    od
}

inline rebuild(more) {
    if
    :: view_region != NONE ->
        each_slot(view_region) { freeze_if_idle() }
        when(!kept, stall; view_region = NONE; view_generation = 0; latest = 0)
    :: else
    fi;
    if
    :: kept || more ->
        fresh = view_region == 0;
        generations++;
        each_slot(fresh) { when(fingerprints[i], stall; fingerprints[i] = 0; words[i] = 0; states[i] = 0; tags[i] = 0) }
        when(view_region != NONE, copy_slots());
        stall; view_region = fresh; view_generation = generations;
        region_version = version; latest = with(LATEST_AT_REBUILD) * now
    :: else
    fi;
    fresh = 0; i = 0; kept = 0; slot = 0
}

inline sweep_shard() {
    lock_shard();
    when(with(KNOWN_BEFORE_CLOCK), stall_for_update; known = table_known[limiter]);
    read_clock(now);
    when(!with(KNOWN_BEFORE_CLOCK), stall_for_update; known = table_known[limiter]);
    stall_for_update;
    when(is_current, version = known >> 1; catch_up(); rebuild(false));
    lock = 0;
    forget()
}

/* locked_keys.pxd and locked_path.pxd */

inline find_and_freeze() { probe(view_region, key, true); when(slot != NONE && with(FREEZE_TO_LOOK), freeze(slot)) }

inline enter() {
    do
    :: if
        :: caller -> refresh(); when(!with(CLOCK_UNDER_LOCK), read_clock(now)); lock_shard()
        :: else -> acquire_if_free(lock, entered); when(!entered, break)
        fi;
        stall_for_update; known = table_known[limiter];
        when(with(FREEZE_BEFORE_CLOCK), find_and_freeze(); slot = 0);
        if
        :: !caller && reading -> now = reading - 1
        :: else -> when(!caller || with(CLOCK_UNDER_LOCK), read_clock(now))
        fi;
        stall_for_update; entered = is_current || !with(CURRENT_UNDER_LOCK);
        when(entered, break);
        lock = 0; now = 0; known = 0;
        when(!caller, break)
    od;
    version = known >> 1;
    if
    :: entered && caller -> catch_up()
    :: entered && !caller && (view_region == NONE || region_version != version && with(REGION_VERSION)) ->
        lock = 0; entered = false
    :: else
    fi;
    when(entered, now = MAX(now, latest))
}

inline insert() {
    probe(view_region, 0, true);
    stall; words[slot] = rule_word; states[slot] = 0; tags[slot] = 0; fingerprints[slot] = key
}

#define is_foreign (slot != NONE && rate_in(slot) != interval)

/* The change takes effect at the first store, since the journal outlives its writer. */
inline save_counter() {
    stall;
    if
    :: words[slot] != rule_word -> begin_commit(slot, rule_word, seen)
    :: else -> states[slot] = seen; tags[slot] = 0
    fi
}

inline check_and_charge() {
    if
    :: !fits(seen, now, interval) ->
        if
        :: !caller && (is_foreign || reading && with(NEEDS_CARE))
        :: caller && is_foreign -> save_counter(); refused(truth[key])
        :: else -> copy(then, truth[key]); refused(then)
        fi
    :: else ->
        if
        :: slot == NONE && view_region != NONE -> insert()
        :: slot == NONE && caller -> rebuild(true); insert() /* The shard has no region, or a full one. */
        :: slot == NONE && !caller /* It has no spare slot. */
        :: else
        fi;
        if
        :: slot != NONE && !(reading && is_foreign && with(FOREIGN_IN_BATCH)) ->
            seen = charged(seen, now, interval);
            save_counter();
            admitted(seen)
        :: else
        fi
    fi
}

inline judge() {
    find_and_freeze();
    stall_for_update; interval = rule.rate;
    when(slot != NONE, seen = converted(states[slot], now, rate_in(slot), interval));
    if
    :: true -> check_and_charge()
    :: running -> decided = true /* A peek thaws the state as it is. */
    fi;
    seen = 0; now = 0; interval = 0;
    replay();
    when(slot != NONE && is_lock_free, thaw());
    lock = 0
}

/* fast_path.pxd */

inline load_cell() { stall; seen = states[slot]; seen_tag = tags[slot]; copy(then, truth[key]) }

inline lock_free() {
    stall_for_update; known = table_known[limiter]; version = known >> 1;
    stall_for_update; live = live_bits(generation);
    load_cell();
    if
    :: reading -> now = reading - 1
    :: else -> read_clock(now); fenced = true
    fi;
    do
    :: when(seen_tag != live, break);
        stall; interval = rule.rate;
        when(words[slot] != rule_word && with(RATE_WORD) || now < rule.since && with(SINCE_CHECK), break);
        stall_for_update; when(!is_current && with(CURRENT_WITH_NO_LOCK), break);
        if
        :: fits(seen, now, interval) ->
            stall;
            if
            :: states[slot] == seen && tags[slot] == seen_tag ->
                states[slot] = charged(seen, now, interval);
                admitted(states[slot]);
                break
            :: else -> load_cell()
            fi
        :: else -> when(fenced || !with(SECOND_READING), refused(then); break)
        fi;
        interval = 0; now = 0;
        read_clock(now);
        fenced = true
    od
}

/* A batch locates its keys, and then takes one reading for them all. `reading` is that time plus 1, or else 0. */
inline decide() {
    slot = NONE;
    when(is_lock_free, stall; region = view_region; generation = view_generation; probe(region, key, false));
    region = 0;
    if
    :: running -> read_clock(reading); reading++
    :: skip
    fi;
    when(slot != NONE, lock_free());
    do
    :: d_step { forget_attempt() }
        when(decided, break);
        enter();
        when(entered, judge());
        caller = true; reading = 0
    od
}

proctype hitter(byte limiter) {
    LOCALS;
    mortal(stall; select(key : 1 .. KEYS); decide())
}

proctype sweeper(byte limiter) {
    LOCALS;
    byte sweeps;
    mortal(do :: sweeps < SWEEPS -> sweep_shard(); sweeps++ :: else -> break od)
}

proctype updater(byte limiter) {
    LOCALS;
    mortal(announce())
}

/* Whatever is left must serve each key as the oracle would. */
proctype auditor(byte limiter) {
    LOCALS;
    byte each;
    atomic { for (each : 1 .. KEYS) { key = each; decide(); forget() } }
}

inline start_with(at, spent) {
    fingerprints[at] = at + 1; words[at] = INTERVAL(0); states[at] = spent * INTERVAL(0); tags[at] = 1;
    truth[at + 1].state = states[at]
}

init {
    byte n;
    atomic {
        numbers[0].rate = INTERVAL(0); truth[1].rate = INTERVAL(0); truth[2].rate = INTERVAL(0);
        rules[0].rate = INTERVAL(0); rules[2].rate = INTERVAL(OTHER == SLOWER);
        /* The first key has spent some permits or all. The second has spent one, or is new. */
        select(n : 1 .. BURST);
        start_with(0, n);
        if
        :: start_with(1, 1)
        :: skip
        fi;
        for (n : 1 .. CALLERS) { run hitter(OTHER && n == 1); running++ }
        do
        :: running < CALLERS + UPDATERS -> run updater(0); running++
        :: else -> break
        od;
        when(SWEEPS, run sweeper(0); running++)
    }
    atomic { running == 0 -> run auditor(0) }
}
