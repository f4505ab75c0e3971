/* One key has a sliding log. The stores and the names are the core's.
 *
 * Only the holder of the shard's lock touches a log, so calls come one at a time: any number of hits, settlements and
 * rebuilds, while the clock moves up to TICKS times. A batch's hit may bring any earlier reading. Up to KILLS holders
 * are killed, each before any store. With COARSEN, the heap may be short of room at any time. */

#define PERSIST_EXPIRY 1
#define WORD_BEFORE_CELL 2
#define ROOM_TO_APPEND 3
#define NEWEST_EXPIRY 4
#define JOURNAL 5
#define REPLAY 6
#define LATEST_AT_SETTLE 7
#define LATEST_AT_REBUILD 8
#define MERGE_INTO_LATER 9
#define EXPIRED_RECEIPT 10
#define CARE_FOR_LOGS 11
#define LATEST_AT_CHARGE 12

#include "common.pml"

/* Rings have 2, 4 or 8 words, so that a few hits fill one and wrap around it. */
#define MAX_ORDER 3
#define WORDS 8
#define MOST_WORDS 2
#define MAX_COST 2
#define END (TICKS + PERIOD)

#define extra(cost) (128 + (cost))
#define is_extra(word) ((word) >= extra(0))
#define capacity(order) ((order) -> 1 << (order) : 0)
#define place(it, index) ((it.head + (index)) % (1 << it.order))
#define word_at(index) ring[place(log, index)]

typedef Cell { byte order, head, length, entries, merged, total, cost }

Cell cell, journal_cell;
byte slot_word, ring[WORDS], latest, clock, kills;
byte journal_word, journal_at, journal_heap_word; /* `journal_at` is a place in the ring plus 1, or else 0. */
bool journal_is_set;

/* These are the holder's own. No slot knows of `fresh` until one store makes it the ring. */
Cell log, old;
byte fresh[WORDS];
byte expiry, now, until, cost, i, word, sum, passed, start, end, found, taken, order, shift, extras, count, at;
bool caller, stale, new_entry;

/* The oracle has the cost that expires at each time, and the time of the key's last hit or settlement. */
byte due[END + 1], last;
bool exact = true; /* Nothing has been killed or coarsened. */

#define count_at(time) d_step { count = 0; for (i : (time) + 1 .. END) { count = count + due[i] }; i = 0 }

/* The hit takes effect a period before its expiry. That must be during its call, and not before the last one. */
inline record() {
    assert(MAX(now, last) + PERIOD <= until && until <= clock + PERIOD);
    last = until - PERIOD;
    due[until] = due[until] + cost
}

inline admitted() { record(); count_at(last); assert(count <= LIMIT) /* Nothing goes over the limit. */ }

inline refused() {
    count_at(MAX(now, last));
    assert(!exact || count + cost > LIMIT) /* Nothing that fits is refused. */
}

/* log.pxd and journal.pxd */

inline copy(to, from) {
    to.order = from.order; to.head = from.head; to.length = from.length; to.entries = from.entries;
    to.merged = from.merged; to.total = from.total; to.cost = from.cost
}

inline empty_log(it) { it.length = 0; it.entries = 0; it.merged = 0; it.total = 0; it.cost = 0 }
inline blank(it) { empty_log(it); it.order = 0; it.head = 0 }

inline may_die() {
    if
    :: kills < KILLS -> kills++; exact = false; goto release
    :: skip
    fi
}

inline store(target, value) { may_die(); target = value }
inline store_pair() { may_die(); d_step { copy(cell, log) } }

inline read() { d_step { copy(log, cell); expiry = slot_word; log.cost = (log.order -> log.cost : log.total) } }

#define push(into, value) into[place(log, log.length)] = value; log.length++

inline drop_ring() {
    log.merged = log.merged || log.entries;
    log.order = 0; log.head = 0; log.length = 0; log.entries = 0; log.cost = log.total
}

inline expire(time) {
    d_step {
        when(expiry <= time, empty_log(log));
        i = 0; passed = 0; sum = 0;
        do
        :: i < log.length && is_extra(word_at(i)) -> sum = sum + word_at(i) - extra(0); i++
        :: i < log.length && word_at(i) <= time ->
            log.total = log.total - sum - 1; log.entries--;
            i++; passed = i; sum = 0
        :: else -> break
        od;
        log.head = place(log, passed); log.length = log.length - passed
    }
}

#define next_expiry MAX(now + PERIOD, (log.total && with(NEWEST_EXPIRY) -> expiry : 0))
#define has_room (!new_entry || log.length + 1 + (log.cost > 1) <= capacity(log.order))

inline plain_expiry() {
    read();
    until = next_expiry;
    when(cost != 1 || expiry <= now || !log.total || log.total >= LIMIT, until = 0);
    when(until != expiry && (log.cost != 1 || log.length >= capacity(log.order) && with(ROOM_TO_APPEND)), until = 0)
}

inline store_word_and_cell() {
    if
    :: with(WORD_BEFORE_CELL) -> store(slot_word, until); store_pair()
    :: else -> store_pair(); store(slot_word, until)
    fi
}

inline append() {
    log.total++;
    if
    :: until == expiry -> log.cost++; store_pair()
    :: else -> store(word_at(log.length), expiry); log.length++; log.entries++; store_word_and_cell()
    fi
}

inline charge() {
    when(!has_room, new_entry = false);
    when(log.total != cell.total && with(PERSIST_EXPIRY), store_pair());
    if
    :: new_entry ->
        when(log.cost > 1, may_die(); push(ring, extra(log.cost - 1)));
        may_die(); push(ring, expiry);
        log.entries++; log.cost = 0
    :: else -> log.merged = log.merged || log.total && until != expiry
    fi;
    log.total = log.total + cost; log.cost = log.cost + cost;
    store_word_and_cell()
}

inline replay() {
    when(journal_at, store(ring[journal_at - 1], journal_heap_word));
    store(slot_word, journal_word);
    may_die(); d_step { copy(cell, journal_cell) }
    store(journal_is_set, false)
}

inline commit(heap_at, heap_word) {
    may_die();
    d_step {
        journal_word = expiry; copy(journal_cell, log); journal_at = heap_at; journal_heap_word = heap_word;
        journal_is_set = with(JOURNAL)
    }
    replay()
}

inline refund_newest() {
    d_step {
        cost = MIN(cost, MIN(log.cost, log.total));
        log.total = log.total - cost; log.cost = log.cost - cost;
        do
        :: !log.cost && log.length ->
            log.length--;
            when(!is_extra(word_at(log.length)), expiry = word_at(log.length); log.cost = 1; log.entries--)
        :: else -> break
        od;
        when(!log.cost, empty_log(log))
    }
}

inline refund() {
    start = log.length; end = log.length; found = expiry;
    do
    :: start && word_at(start - 1) >= until ->
        start--;
        when(!is_extra(word_at(start)), end = start; found = word_at(start))
    :: else -> break
    od;
    when(!log.total || found < until || found != until && !log.merged, cost = 0);
    do
    :: start < end ->
        word = word_at(start);
        taken = MIN(cost, MIN(word - extra(0), log.total));
        when(taken, cost = cost - taken; log.total = log.total - taken; commit(1 + place(log, start), word - taken));
        start++
    :: else -> break
    od;
    if
    :: cost && end < log.length -> log.total--; log.entries--; commit(1 + place(log, end), extra(0))
    :: cost && end == log.length -> refund_newest(); commit(0, 0)
    :: else
    fi
}

#define packed_length(it) MIN(it.length, 2 * it.entries + 1)

inline order_for() {
    order = 1;
    do
    :: order < MAX_ORDER && capacity(order) < packed_length(log) + MOST_WORDS -> order++
    :: else -> break
    od
}

inline repack() {
    d_step {
        log.length = 0; log.entries = 0; found = 0; sum = 0; extras = 0;
        for (i : 0 .. old.length) {
            word = (i < old.length -> ring[place(old, i)] : expiry);
            if
            :: is_extra(word) -> extras = extras + word - extra(0)
            :: else ->
                if
                :: sum && found >> shift != word >> shift && log.length + MOST_WORDS <= capacity(log.order) ->
                    when(sum > 1, push(fresh, extra(sum - 1)));
                    push(fresh, found);
                    log.entries++; sum = 0
                :: else
                fi;
                log.merged = log.merged || sum;
                exact = exact && !sum;
                found = (sum && !with(MERGE_INTO_LATER) -> found : word);
                sum = sum + extras + 1; extras = 0
            fi
        }
        log.cost = sum - 1 + old.cost
    }
}

/* Where the ring is too small, any shift stands for `merge_shift`. */
inline move() {
    if
    :: !order -> exact = exact && !log.entries; drop_ring()
    :: else ->
        d_step { copy(old, log); log.order = order; log.head = 0; shift = 0 }
        if
        :: old.length == packed_length(old) && old.length <= capacity(order) ->
            d_step { for (i : 1 .. old.length) { fresh[i - 1] = ring[place(old, i - 1)] } skip }
        :: else -> when(packed_length(old) > capacity(order), select(shift : 0 .. 4)); repack()
        fi
    fi;
    store_pair();
    d_step { for (i : 0 .. WORDS - 1) { ring[i] = fresh[i] } skip }
}

/* fast_path.pxd, locked_path.pxd, adjust.pxd and rebuild.pxd */

inline look() {
    read();
    expire(now);
    until = next_expiry;
    new_entry = log.total && until != expiry
}

/* With no `caller`, a hit that finds no block is left undecided, which changes nothing. */
inline reserve_and_charge() {
    when(with(LATEST_AT_CHARGE), latest = now);
    if
    :: !has_room -> order_for(); move()
    :: !has_room && COARSEN && caller -> exact = false
    :: else
    fi;
    charge()
}

inline hit() {
    select(cost : 1 .. MAX_COST);
    if
    :: caller = true; now = clock
    :: now = clock
    :: clock > latest -> stale = true; select(now : latest .. clock - 1) /* `enter` raises any older one to `latest`. */
    fi;
    if
    :: !caller -> plain_expiry() /* `allow` tries this first, and `hit` does not. */
    :: skip
    fi;
    if
    :: until -> append(); admitted()
    :: else ->
        look();
        if
        :: log.total + cost > LIMIT -> when(!stale || !with(CARE_FOR_LOGS) || until <= now + PERIOD, refused())
        :: else -> reserve_and_charge(); admitted()
        fi
    fi
}

/* The oracle gives a refund at once, so the log errs against the key if only a part of it is made. */
inline settle() {
    caller = true; now = clock;
    look();
    when(with(LATEST_AT_SETTLE), latest = now);
    count_at(now);
    if
    :: count == LIMIT -> cost = 1; reserve_and_charge(); record() /* The hit cost more, and goes over the limit. */
    :: select(until : MAX(now, 1) .. now + PERIOD);
        select(cost : 1 .. MAX_COST);
        if
        :: until > now && due[until] >= cost -> due[until] = due[until] - cost; last = now; refund()
        :: until == now && !with(EXPIRED_RECEIPT) -> refund()
        :: else
        fi;
        when(cell.total && slot_word <= now, read(); empty_log(log); store_pair()) /* This is `clear_slot`. */
    fi
}

/* The copy is private until the region is published, so that is the only store. */
inline rebuild() {
    now = clock;
    read();
    order = log.order;
    if
    :: !log.total || expiry <= now -> blank(cell); slot_word = 0
    :: else ->
        if
        :: expire(now); order_for(); order = (log.entries -> MIN(order, log.order) : 0); read() /* It trims. */
        :: skip
        fi;
        do
        :: COARSEN && order -> order--
        :: break
        od;
        when(order < log.order, expire(now));
        move()
    fi;
    when(with(LATEST_AT_REBUILD), latest = now)
}

inline audit() {
    read();
    d_step {
        assert(log.length <= capacity(log.order) && (log.cost || !log.total));
        sum = log.cost; count = 0; found = 0;
        for (i : 1 .. log.length) {
            word = word_at(i - 1);
            if
            :: is_extra(word) -> sum = sum + word - extra(0)
            :: else -> assert(found < word && word < expiry); found = word; sum++; count++
            fi
        }
        assert(sum == log.total && count == log.entries) /* The cell matches the entries. */
    }
    for (at : clock .. END) {
        expire(at);
        count_at(at);
        assert(log.total >= count); /* Nothing is forgiven, now or later. */
        assert(log.total == count || !exact)
    }
}

/* Clearing what is no longer needed merges states that differ only there. */
inline forget() {
    d_step {
        for (i : 0 .. WORDS - 1) { fresh[i] = 0 }
        for (i : 0 .. MIN(last, clock)) { due[i] = 0 }
        if
        :: !journal_is_set ->
            blank(journal_cell); journal_word = 0; journal_at = 0; journal_heap_word = 0;
            for (i : cell.length + 1 .. capacity(cell.order)) { ring[place(cell, i - 1)] = 0 }
        :: else
        fi;
        blank(log); blank(old);
        expiry = 0; now = 0; until = 0; cost = 0; i = 0; word = 0; sum = 0; passed = 0; start = 0; end = 0; found = 0;
        taken = 0; order = 0; shift = 0; extras = 0; count = 0; at = 0; caller = 0; stale = 0; new_entry = 0
    }
}

init {
    do
    :: atomic {
        if
        :: journal_is_set && with(REPLAY) -> replay() /* Only `lock_shard` can take a dead holder's lock. */
        :: else ->
            if
            :: clock < TICKS -> clock++
            :: hit()
            :: settle()
            :: rebuild()
            fi
        fi;
release:
        when(!journal_is_set || !with(REPLAY), audit());
        forget()
    }
    od
}
