/* Processes stall, read the clock, take locks and are killed. */

byte clock, victim, running;

/* A process runs atomically up to its next `stall`, where any other may go instead: `timeout` holds once all are
 * stalled. One stands before each access that another process could notice or change. The audit runs alone. */
#define stall (timeout || !running)

#define mortal(steps) atomic { { steps } unless { victim == _pid }; forget(); running-- }

/* Time shows only in readings, so it passes there. */
inline read_clock(into) {
    stall;
    do
    :: clock < TICKS * TICK -> clock = clock + TICK
    :: break
    od;
    into = clock
}

/* A dead holder looks like a stalled one until its lock is taken over, so this is where it dies. */
inline acquire(word) {
    if
    :: stall && (word == 0 || word == victim)
    :: stall && KILLS && word != 0 && word != _pid && !victim -> victim = word
    fi;
    word = _pid
}

inline acquire_if_free(word, taken) {
    stall;
    taken = word == 0;
    when(taken, word = _pid)
}
