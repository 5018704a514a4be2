/* The writer lock's takeover and the redo record, as in sync/lock.c, sync/journal.c and table/chunk.c.
 *
 * Three clients add and remove one chunk, while a reader pins it without the lock. Two of them may
 * be killed between any two statements, also while they wait or recover.
 *
 * Each name in an #ifdef breaks the protocol in one way, and must make the search fail. */

#define CLIENTS 3
#define TURNS_EACH 2

/* The places in the pool that a record can name. */
#define STATE 0
#define INDEXED 1
#define CHUNKS 2
#define REMOVING 3
byte pool[4];

#define EMPTY 0
#define LIVE 1
#define DYING 2
bool pinned; /* in one word with STATE */

byte holder, turn; /* one word */
byte count, places[4], values[4];
bool dead[CLIENTS + 1];

/* Not in the pool. */
bool inside[CLIENTS + 1];
#define IS_WORKING(c) (inside[c] && !dead[c])

#if defined(NO_TAKEOVER)
#define IS_GONE(c) false
#elif defined(TAKEOVER_FROM_THE_SLOW)
#define IS_GONE(c) true
#elif defined(IDS_ARE_SHARED)
/* As with thread ids in two PID namespaces: the death of either counts for both. */
#define IS_GONE(c) (dead[c] || (c < 3 && dead[3 - c]))
#else
#define IS_GONE(c) dead[c]
#endif

inline acquire() {
    do
    :: atomic { (!holder || IS_GONE(holder)) -> seen_holder = holder; seen_turn = turn }
       atomic {
           if
#ifdef TAKEOVER_IS_A_PLAIN_STORE
           :: seen_holder || (!holder && turn == seen_turn) ->
#else
           :: holder == seen_holder && turn == seen_turn ->
#endif
              holder = me; turn = (seen_turn + 1) % 2; /* the count of turns wraps */
              assert(!IS_WORKING(1) && !IS_WORKING(2) && !IS_WORKING(3));
              inside[me] = true; seen_holder = 0; seen_turn = 0;
              break
           :: else
           fi
       }
    od
}

inline record(place, value) {
#ifdef COUNT_BEFORE_RECORD
    count = length + 1;
#endif
    places[length] = place;
    d_step { values[length] = value; length++ }
}

inline replay() {
    length = count;
#ifdef COUNT_CLEARED_BEFORE_WRITES
    count = 0;
#endif
    do
    :: d_step {
           i < length ->
#ifdef RECORD_HOLDS_A_DIFFERENCE
           pool[places[i]] = (places[i] == CHUNKS -> pool[CHUNKS] + 2 * values[i] - 1 : values[i]);
#else
           pool[places[i]] = values[i];
#endif
           i++
       }
    :: else -> break
    od;
    atomic { count = 0; length = 0; i = 0 }
}

inline commit() { count = length; replay() }

inline add() {
    record(CHUNKS, pool[CHUNKS] + 1);
    record(STATE, LIVE);
    record(INDEXED, 1);
    commit()
}

inline finish_removal() {
    if
    :: pool[REMOVING] && pool[STATE] == DYING ->
       record(INDEXED, 0);
       record(CHUNKS, pool[CHUNKS] - 1);
       record(STATE, EMPTY);
       record(REMOVING, 0);
       commit()
    :: else
    fi
}

inline evict() {
#ifndef SWAP_BEFORE_INTENT
    pool[REMOVING] = 1;
#endif
#ifdef SWAP_IS_PART_OF_THE_RECORD
    if :: !pinned -> record(STATE, DYING); commit() :: else fi;
#else
    d_step { if :: !pinned -> pool[STATE] = DYING :: else fi }
#endif
#ifdef SWAP_BEFORE_INTENT
    pool[REMOVING] = 1;
#endif
    finish_removal()
}

inline check() {
    assert(pool[STATE] != DYING && pool[INDEXED] == pool[STATE] && pool[CHUNKS] == pool[STATE])
}

/* A client that waits for ever is an invalid end state. */
proctype client(byte me) {
    byte seen_holder, seen_turn, length, i, turns;
    {
        do
        :: turns < TURNS_EACH ->
           acquire();
#ifndef NO_REDO
           replay();
#endif
           finish_removal();
           check();
           if :: pool[STATE] == EMPTY -> add() :: else -> evict() fi;
           check();
           d_step { inside[me] = false; holder = 0; turns++ }
        :: else -> break
        od
    } unless {
        d_step { dead[me] -> seen_holder = 0; seen_turn = 0; length = 0; i = 0; turns = 0 }
    }
}

proctype reader() {
end:
    do
    :: d_step { pool[INDEXED] && pool[STATE] == LIVE -> pinned = true }
       d_step { assert(pool[STATE] == LIVE); pinned = false }
    od
}

proctype killer(byte victim) { dead[victim] = true }

init {
    atomic {
        run client(1); run client(2); run client(3); run reader(); run killer(1); run killer(2)
    }
}
