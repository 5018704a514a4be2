/* The ring of commits, as in src_c/tier/commit_log.c.
 *
 * Three clients commit into a ring of two slots, and so overrun it. One of them may die between
 * taking a position and filling its slot. The tier's writer follows, and may give up on a slot that
 * is not filled. It must never take one position's commit for another's, nor pass the head.
 *
 * Each name in an #ifdef breaks the protocol in one way, and must make the search fail. */

#define RING 2
#define COMMITS_EACH 2
#define CYCLE(position) ((position) / RING + 1)

byte head, cursor;
byte cycle[RING], handle[RING]; /* one word for each slot */

/* These are not in the pool. */
byte handle_at[3 * COMMITS_EACH];
byte delivered, given_up, taken;

proctype client(byte me) {
    byte round, position;
    do
    :: round < COMMITS_EACH ->
       round++;
#ifdef HEAD_IS_A_PLAIN_STORE
       position = head;
       atomic { head = position + 1; taken++; handle_at[position] = 2 * me + round }
#else
       atomic { position = head; head++; taken++; handle_at[position] = 2 * me + round }
#endif
       if
       :: me == 1 -> break
       :: skip
       fi;
#ifdef CYCLE_IS_A_SECOND_WORD
       cycle[position % RING] = CYCLE(position);
       handle[position % RING] = 2 * me + round
#else
       atomic { cycle[position % RING] = CYCLE(position); handle[position % RING] = 2 * me + round }
#endif
    :: else -> break
    od
}

proctype writer() {
    byte lost;
end:
    do
    :: atomic { head > cursor -> lost = (head - cursor > RING -> head - cursor - RING : 0) }
       atomic {
           cursor = cursor + lost; given_up = given_up + lost; lost = 0;
           if
#ifdef CYCLE_IS_IGNORED
           :: cycle[cursor % RING] ->
#else
           :: cycle[cursor % RING] == CYCLE(cursor) ->
#endif
              assert(handle[cursor % RING] == handle_at[cursor]); delivered++; cursor++
           :: else -> if :: given_up++; cursor++ :: skip fi
           fi;
           assert(cursor <= head)
       }
    od
}

init {
    atomic { run client(1); run client(2); run client(3); run writer() }
    /* Every commit was either delivered or counted as skipped. */
    timeout -> assert(delivered + given_up == taken)
}
