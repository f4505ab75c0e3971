/* What must hold: each key's decisions are those of one token bucket that serves a caller at a time.
 * A bucket's state is the time at which it is full again. Each version of the numbers halves its rate. */

#define BURST 2
#define INTERVAL(number) (1 << (number))
#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define charged(full_at, now, interval) (MAX(full_at, now) + (interval))
#define fits(full_at, now, interval) (charged(full_at, now, interval) - (now) <= BURST * (interval))
#define converted(full_at, since, old, new) ((full_at) > (since) -> (since) + ((full_at) - (since)) * (new) / (old) : (full_at))

typedef Truth {
    byte state;
    byte version;
    byte last /* the time of the last admission or update */
}

Truth truth[KEYS + 1];
byte began[UPDATERS + 1]; /* by version */

inline copy(to, from) {
    to.state = from.state;
    to.version = from.version;
    to.last = from.last
}

inline bring_up(bucket, to) {
    do
    :: bucket.version < to ->
        bucket.version++;
        assert(bucket.last <= began[bucket.version]);
        bucket.last = began[bucket.version];
        bucket.state = converted(bucket.state, bucket.last, INTERVAL(bucket.version - 1), INTERVAL(bucket.version))
    :: else -> break
    od;
    assert(bucket.version == to)
}

/* A caller whose reading is older than the key's last event takes effect at that event, which was during its call. */
inline admitted(bucket, recorded) {
    bring_up(bucket, version);
    bucket.last = MAX(bucket.last, now);
    assert(fits(bucket.state, bucket.last, INTERVAL(version))); /* nothing over the limit */
    bucket.state = charged(bucket.state, bucket.last, INTERVAL(version));
    assert(recorded == bucket.state) /* nothing forgiven, nothing counted twice */
}

/* `bucket` is the truth as it was when the caller read the state. */
inline refused(bucket) {
    bring_up(bucket, version);
    assert(!fits(bucket.state, MAX(bucket.last, now), INTERVAL(version))) /* nothing that fits is refused */
}
