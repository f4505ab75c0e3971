/* One shard, step by step as in the core, whose names these are. -DWITHOUT=<name> takes one safeguard out. */

#define GENERATION_TAG 1
#define VERSION_TAG 2
#define FREEZING 3
#define SECOND_IDLE_CHECK 4
#define CLOCK_UNDER_LOCK 5
#define SECOND_READING 6
#define SINCE_CHECK 7
#define VERSION_RECHECK 8
#define CONVERTED_CHECK 9
#define CONVERT_ALL 10
#define with(safeguard) (WITHOUT != safeguard)

#define NONE 9
#define LIVE 128
#define UNSTAMPED(version) (100 - (version))
#define tag_of(generation, version) (with(GENERATION_TAG) * (generation) * 4 + with(VERSION_TAG) * (version))
#define each_slot(region) for (i : (region) * KEYS .. (region) * KEYS + KEYS - 1)
#define when(condition, steps) if :: condition -> steps :: else fi

/* A process runs atomically up to its next `stall`, where any other may go instead: `timeout` holds once all are
 * stalled. One stands before each access that another process could notice or change. The audit runs alone. */
#define stall (timeout || !running)

/* Two regions of KEYS slots, which rebuilds use in turn. */
byte fingerprints[2 * KEYS], states[2 * KEYS], tags[2 * KEYS], region_version[2];
byte view_region, view_generation, generations;
byte header_version, rules[2], header_since[2];
byte clock, lock, update_lock, victim, running;

#define LOCALS \
    byte key, now, region, generation, slot, version, seen, seen_tag, interval, i, fresh, reading; \
    bool fenced, kept, decided; \
    Truth known

/* Clearing what is no longer needed merges states that differ only there. */
inline forget_attempt() {
    region = 0; generation = 0; slot = 0; version = 0; seen = 0; seen_tag = 0; interval = 0; fenced = 0;
    known.state = 0; known.version = 0; known.last = 0
}

inline forget() { forget_attempt(); key = 0; now = 0; i = 0; fresh = 0; reading = 0; kept = 0; decided = 0 }

/* Time shows only in readings, so it passes there. */
inline read_clock(into) {
    stall;
    do
    :: clock < TICKS -> clock++
    :: break
    od;
    into = clock
}

/* locks.pxd. Until its lock is taken over a dead holder looks like a stalled one, so this is where it dies. */

inline acquire(word) {
    if
    :: stall && (word == 0 || word == victim)
    :: stall && word != 0 && !victim -> victim = word
    fi;
    word = _pid
}

/* layout.pxd */

inline freeze(at) { when(tags[at] >= LIVE, stall; tags[at] = tags[at] % LIVE) }
inline thaw(at) { stall; tags[at] = tags[at] | LIVE }

inline version_start() {
    if
    :: header_since[version & 1] == UNSTAMPED(version) ->
        read_clock(reading);
        stall;
        when(header_since[version & 1] == UNSTAMPED(version),
             header_since[version & 1] = reading; began[version] = reading);
        reading = 0
    :: else
    fi
}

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

/* table/update.pxd */

inline convert_slot() {
    freeze(i);
    if
    :: tags[i] != tag_of(view_generation, version) || !with(CONVERTED_CHECK) || !with(VERSION_TAG) ->
        stall;
        states[i] = converted(states[i], header_since[version & 1], rules[(version + 1) & 1], rules[version & 1]);
        tags[i] = tag_of(view_generation, version)
    :: else
    fi;
    thaw(i)
}

inline catch_up() {
    if
    :: view_region != NONE && region_version[view_region] != version ->
        version_start();
        each_slot(view_region) { when(fingerprints[i], convert_slot()) }
        i = 0;
        stall; region_version[view_region] = version
    :: else
    fi
}

inline announce() {
    acquire(update_lock);
    version = header_version;
    version_start();
    when(with(CONVERT_ALL), acquire(lock); catch_up(); lock = 0);
    stall; rules[(version + 1) & 1] = INTERVAL(version + 1);
    stall; header_since[(version + 1) & 1] = UNSTAMPED(version + 1);
    stall; header_version++;
    version++;
    version_start();
    update_lock = 0
}

/* table/sizing.pxd, rebuild.pxd and sweep.pxd */

/* A state only rises, so one that is not idle now would be found so after a stall too. */
inline freeze_if_idle() {
    kept = fingerprints[i] && states[i] > now;
    when(fingerprints[i] && !kept, freeze(i); kept = states[i] > now && with(SECOND_IDLE_CHECK))
}

/* Backwards, so that keys trade places, as they do when the capacity changes. */
inline copy_keys() {
    i = view_region * KEYS + KEYS;
    slot = fresh * KEYS;
    do
    :: i > view_region * KEYS ->
        i--;
        freeze_if_idle();
        if
        :: kept ->
            when(with(FREEZING), freeze(i));
            stall; fingerprints[slot] = fingerprints[i];
            stall; states[slot] = states[i]; tags[slot] = tag_of(generations, version) | LIVE;
            slot++
        :: else
        fi
    :: else -> break
    od
}

inline rebuild(newcomer) {
    fresh = (newcomer -> view_region == 0 : NONE);
    when(view_region != NONE, each_slot(view_region) { freeze_if_idle(); fresh = (kept -> 1 - view_region : fresh) });
    if
    :: fresh != NONE ->
        generations++;
        each_slot(fresh) { when(fingerprints[i] || tags[i], stall; fingerprints[i] = 0; states[i] = 0; tags[i] = 0) }
        region_version[fresh] = version;
        when(view_region != NONE, copy_keys())
    :: else
    fi;
    stall; view_region = fresh; view_generation = (fresh == NONE -> 0 : generations);
    fresh = 0; i = 0; kept = 0; slot = 0
}

inline sweep() {
    acquire(lock);
    read_clock(now);
    stall; version = header_version;
    catch_up();
    rebuild(false);
    lock = 0;
    forget()
}

/* decide/locked_keys.pxd and locked_path.pxd */

inline enter() {
    acquire(lock);
    do
    :: stall; version = header_version;
        version_start();
        catch_up();
        probe(view_region, key, true);
        when(slot != NONE, freeze(slot));
        now = MAX(now, header_since[version & 1]);
        when(with(CLOCK_UNDER_LOCK), read_clock(now));
        stall; when(header_version == version, break);
        now = 0
    od
}

inline insert() {
    if
    :: view_region != NONE
    :: rebuild(true) /* no region, or a full one */
    fi;
    probe(view_region, 0, true);
    stall; states[slot] = 0; tags[slot] = tag_of(view_generation, version);
    stall; fingerprints[slot] = key
}

inline decide_under_lock() {
    enter();
    when(slot == NONE, insert());
    stall;
    if
    :: fits(states[slot], now, rules[version & 1]) ->
        states[slot] = charged(states[slot], now, rules[version & 1]);
        tags[slot] = tag_of(view_generation, version);
        admitted(truth[key], states[slot])
    :: else -> copy(known, truth[key]); refused(known)
    fi;
    thaw(slot);
    lock = 0
}

/* decide/fast_path.pxd */

inline load_cell() { stall; seen = states[slot]; seen_tag = tags[slot]; copy(known, truth[key]) }

inline lock_free() {
    stall; version = header_version;
    load_cell();
    if
    :: skip /* a batch keeps its reading */
    :: now = 0; read_clock(now); fenced = true
    fi;
    do
    :: when(seen_tag != (tag_of(generation, version) | LIVE), break);
        stall; interval = rules[version & 1];
        stall; when(now < header_since[version & 1] && with(SINCE_CHECK), break);
        stall; when(header_version != version && with(VERSION_RECHECK), break);
        if
        :: fits(seen, now, interval) ->
            stall;
            if
            :: states[slot] == seen && tags[slot] == seen_tag ->
                states[slot] = charged(seen, now, interval);
                admitted(truth[key], states[slot]);
                decided = true;
                break
            :: else -> load_cell()
            fi
        :: else -> when(fenced || !with(SECOND_READING), refused(known); decided = true; break)
        fi;
        interval = 0; now = 0;
        read_clock(now);
        fenced = true
    od
}

inline decide() {
    read_clock(now); /* a batch's reading, which may be older than everything that it then sees */
    stall; region = view_region; generation = view_generation;
    probe(region, key, false);
    region = 0;
    when(slot != NONE, lock_free());
    forget_attempt();
    now = (with(CLOCK_UNDER_LOCK) -> 0 : now);
    when(!decided, decide_under_lock())
}
