/* All the models use these. -DWITHOUT=<name> takes one safeguard out. */

#define with(safeguard) (WITHOUT != safeguard)
#define when(condition, steps) if :: condition -> steps :: else fi
#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define MIN(a, b) ((a) < (b) -> (a) : (b))

/* A bucket's state is the time at which it is full again. */
#define charged(full_at, now, interval) (MAX(full_at, now) + (interval))
#define fits(full_at, now, interval) (charged(full_at, now, interval) - (now) <= BURST * (interval))
