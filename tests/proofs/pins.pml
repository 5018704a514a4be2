/* Pin, renew, release, expire and evict on one entry, as in src_c/table/entry.c.
 *
 * Each statement is one access to the pool, and any process may wait for any time between two.
 * A reader that dies is one that never releases. Time passes at any moment.
 *
 * Each name in an #ifdef breaks the protocol in one way, and must make the search fail. */

#define MAX_PINS 2
#define CHUNKS 2 /* stored one after the other; chunk n has key n and lies at place n % 2 */

#define WRITING 1
#define LIVE 2
#define DYING 3

/* The word. The count's field is just wide enough, so an overflow runs into the round. */
#define STATE(w) ((w) & 3)
#define PINS(w) ((w) >> 2 & 3)
#define ROUND(w) ((w) >> 4 & 7)
#define GENERATION(w) ((w) >> 7)
#define ONE_PIN 4
#define WORD(generation, round, state) ((generation) << 7 | (round) << 4 | (state))

short word = WORD(0, 0, LIVE);
byte key = 1, place = 1;
byte bytes[2] = { 0, 1 }; /* the key whose chunk is there, or 0 for rubbish */
byte clock, deadline = 1;

/* A real deadline is in nanoseconds and does not come back to an old value. So a swap on it
 * succeeds only if nobody has written it since: watching[r] stands for reader r's old value. */
bool watching[2];
inline set_deadline(value) { deadline = value; watching[0] = false; watching[1] = false }

/* Not in the pool: what each reader holds, for the monitor. */
short held[2];
byte held_until[2];
#define IS_COUNTED(r) (held[r] && held[r] >> 4 == word >> 4)

inline extend(until) {
    d_step { if :: deadline < until -> set_deadline(until) :: else fi }
}

inline extend_deadline(until) {
#ifdef SHORTENING_GOES_UNNOTICED
    extend(until)
#else
    d_step { if :: deadline < until -> set_deadline(until) :: else -> set_deadline(deadline) fi }
#endif
}

inline one_more_pin() {
#ifdef COUNT_DOES_NOT_SATURATE
    mine = seen + ONE_PIN
#else
    mine = (PINS(seen) == MAX_PINS -> seen : seen + ONE_PIN)
#endif
}

inline pin() {
#ifndef PLACE_IS_READ_LAST
    where = place;
#endif
    if :: until = clock + 1 :: until = clock + 2 fi;
    do
    :: seen = word;
       if :: GENERATION(seen) != GENERATION(found) || STATE(seen) != LIVE -> goto done :: else fi;
       extend(until);
       d_step { watching[me] = deadline > until }
       atomic {
           if
           :: word == seen -> one_more_pin(); word = mine; break
           :: else
           fi
       }
    od;
    atomic {
        if
        :: PINS(seen) == 0 && watching[me] -> set_deadline(until)
        :: else -> extend_deadline(until)
        fi;
        watching[me] = false; seen = 0; held[me] = mine; held_until[me] = until
    }
}

inline renew() {
    until = clock + 2;
    do
    :: seen = word;
       if :: GENERATION(seen) != GENERATION(mine) -> break :: else fi;
       extend(until);
       atomic {
           if
           :: word == seen ->
              if :: ROUND(seen) == ROUND(mine) -> mine = seen :: else -> one_more_pin() fi;
              word = mine
           :: else -> goto again
           fi
       }
       atomic { extend_deadline(until); held[me] = mine; held_until[me] = until }
       break;
again: skip
    od;
    seen = 0
}

/* The loop of swaps in C takes effect at one instant: that of its last look at the word. */
inline release() {
    atomic {
        held[me] = 0; held_until[me] = 0;
#ifdef RELEASE_IGNORES_GENERATION
        good = true;
#else
        good = GENERATION(word) == GENERATION(mine);
#endif
        if
#ifdef RELEASE_IGNORES_ROUND
        :: good && PINS(word) > 0 && PINS(word) < MAX_PINS -> word = word - ONE_PIN
#else
        :: good && ROUND(word) == ROUND(mine) && PINS(word) > 0 && PINS(word) < MAX_PINS ->
           word = word - ONE_PIN
#endif
        :: else
        fi
    }
}

proctype reader(byte me) {
    short found, seen, mine;
    byte wanted, where, until;
    bool right, good;

    /* The search of the index. Any key may be the one that was asked for. */
    found = word;
    if :: STATE(found) != LIVE -> goto done :: else fi;
    wanted = key;
    if :: GENERATION(word) != GENERATION(found) -> goto done :: else fi;

    pin();
#ifdef PLACE_IS_READ_LAST
    where = place;
#endif
    d_step {
        assert(where == wanted % 2); /* else one chunk's size may go with another's place */
        right = bytes[where] == wanted;
        found = 0; where = 0; wanted = 0; until = 0
    }
    if
    :: me == 0 -> renew()
    :: me == 1 -> goto done /* a leak */
    :: skip
    fi;
    release();
    assert(!good || right);
#ifdef RELEASE_CAN_BE_REPEATED
    release();
#endif
done: /* Forgetting what is no longer needed keeps the search small. */
    atomic {
        watching[me] = false; found = 0; seen = 0; mine = 0; wanted = 0; where = 0; until = 0;
        right = false; good = false
    }
}

/* The lock's holder. It evicts the chunk, scribbles on its place, and stores the next. */
proctype writer() {
    short seen;
    byte chunk = 2;
    do
    :: chunk > CHUNKS -> break
    :: else ->
       seen = word;
       if
       :: PINS(seen) == 0 || deadline <= clock ->
#ifdef BYTES_CHANGE_BEFORE_GENERATION
          bytes[place] = 0;
#endif
          atomic {
              if
#ifdef EVICTION_IS_A_PLAIN_STORE
              :: true -> assert(PINS(seen) || !PINS(word));
#else
              :: word == seen -> assert(PINS(seen) || !PINS(word));
#endif
#ifdef GENERATION_STAYS
                 word = WORD(GENERATION(seen), 0, DYING)
#else
                 word = WORD(GENERATION(seen) + 1, 0, DYING)
#endif
              :: else -> goto retry
              fi
          }
          bytes[place] = 0;
          key = chunk;
          place = chunk % 2;
          d_step { set_deadline(clock + 2) }
          word = WORD(GENERATION(word), 0, WRITING);
          bytes[place] = chunk;
          word = WORD(GENERATION(word), 0, LIVE);
          chunk++
       :: else
       fi;
retry: seen = 0
    od
}

proctype sweeper() {
    short seen;
    seen = word;
    if
    :: PINS(seen) && deadline <= clock ->
       d_step {
           if
           :: word == seen -> word = WORD(GENERATION(seen), ROUND(seen) + 1, STATE(seen))
           :: else
           fi;
           seen = 0
       }
    :: else -> seen = 0
    fi
}

/* A short hold ends at 1, and a long one, unless it began late, at 2. */
proctype time() { clock = 1 }

/* A pin that has not been dropped is in the count, and the deadline is no earlier than its own. */
#define PROTECTED(r) (!IS_COUNTED(r) || (PINS(word) && deadline >= held_until[r]))
#define INVARIANT (PINS(word) <= MAX_PINS && PROTECTED(0) && PROTECTED(1))

proctype monitor() {
end: atomic { !INVARIANT -> assert(false) }
}

init {
    atomic {
        /* Somebody may have leaked a pin already. */
        if :: word = word + ONE_PIN :: skip fi;
        run reader(0); run reader(1); run writer(); run sweeper(); run time(); run monitor()
    }
}
