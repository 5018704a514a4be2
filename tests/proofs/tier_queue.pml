/* The queue of requests to the daemon, as in src_c/tier/requests.c.
 *
 * Two clients ask and withdraw through one slot, whose body has two words. A client may die while
 * it fills the slot. Two of the daemon's threads take and answer, and a third frees dead clients'
 * slots.
 *
 * Each name in an #ifdef breaks the protocol in one way, and must make the search fail. */

#define ASKS_EACH 2

#define FREE 0
#define FILLING 1
#define ASKED 2
#define SERVING 3
byte state, about; /* one word */
byte body[2];
byte tickets;
bool dead[3];

/* These are not in the pool. */
byte body_of[5];   /* what was asked, by ticket */
byte takers[5];    /* how many threads took it */
bool may_close[5]; /* its client has withdrawn it, or a thread has served it */

inline finish(t) {
    may_close[t] = true;
    atomic {
        if
#ifdef FINISH_IGNORES_THE_TICKET
        :: state >= ASKED ->
#else
        :: state >= ASKED && about == t ->
#endif
           assert(may_close[about]); state = FREE; about = 0
        :: else
        fi
    }
}

proctype client(byte me) {
    byte round, ticket, value;
end:
    do
    :: atomic { round < ASKS_EACH && state == FREE -> state = FILLING; about = me; round++ }
       value = 2 * me + round;
       body[0] = value;
       if
       :: dead[me] = true; break
       :: skip
       fi;
       atomic { tickets++; ticket = tickets; body_of[ticket] = value }
#ifdef PUBLISHED_BEFORE_IT_IS_FILLED
       atomic { state = ASKED; about = ticket }
       body[1] = value;
#else
       body[1] = value;
       atomic { state = ASKED; about = ticket }
#endif
       if
       :: finish(ticket)
       :: skip
       fi
    od
}

proctype reader() {
    byte ticket, first, second;
end:
    do
    :: atomic { state == ASKED -> ticket = about }
       first = body[0];
       second = body[1];
       if
#if defined(TAKE_IGNORES_THE_TICKET)
       :: atomic { state == ASKED -> ticket = about; state = SERVING }
#elif defined(TAKE_IS_A_PLAIN_STORE)
       :: atomic { about == ticket && state >= ASKED -> state = SERVING }
#else
       :: atomic { state == ASKED && about == ticket -> state = SERVING }
#endif
          atomic {
              takers[ticket]++;
              assert(takers[ticket] == 1 && first == body_of[ticket] && second == first)
          }
          finish(ticket)
       :: atomic { state != ASKED || about != ticket -> skip }
       fi;
       atomic { ticket = 0; first = 0; second = 0 }
    od
}

proctype sweeper() {
    byte owner;
end:
    do
#ifdef SWEEP_TAKES_FROM_THE_SLOW
    :: atomic { state == FILLING -> owner = about }
#else
    :: atomic { state == FILLING && dead[about] -> owner = about }
#endif
       atomic {
           if
           :: state == FILLING && about == owner -> state = FREE; about = 0
           :: else
           fi;
           owner = 0
       }
    od
}

init {
    atomic { run client(1); run client(2); run reader(); run reader(); run sweeper() }
    /* Once nothing can move, no request waits and no dead client has the slot. */
    timeout -> assert(state == FREE)
}
