/* One round of the consensus in src/group/consensus.h, for Spin. tools/model_check.py runs it.
 *
 * A rank may die between any two steps, and a coordinator reads the votes one at a time. On each
 * read of a dead rank, the reader may get its final vote, or may only suspect it. Unless
 * RELIABLE is defined, it may suspect any live rank too, which covers every way of cutting links.
 * Under PROOF it suspects nobody, as on one host. A proposal may reach a follower at any later time.
 *
 * Safety: all ranks that decide, including those that then die, decide the same.
 * Liveness, under RELIABLE: no live rank is left waiting or without a majority, and none is left out.
 *
 * TIES_WIN, FORGETS_DEAD_VOTES and IGNORES_ACCEPTED each break one rule, and must fail the check.
 */

typedef Vote {
  bool has_joined;
  byte ballot;
  byte accepted_ballot;
  byte accepted;  /* The members, as a mask. Zero means none. */
  byte decided;
  bool is_dead
}

Vote votes[RANKS];
byte proposals[BALLOTS];
byte first_decision;
byte deaths;

#define own votes[self]
#define coordinator (own.ballot % RANKS)
#define has_accepted(rank) (votes[rank].accepted != 0 && votes[rank].accepted_ballot == own.ballot)
#define is_ahead(rank) (votes[rank].decided != 0 || votes[rank].ballot > own.ballot)
#define is_in_ballot(rank) (votes[rank].has_joined && votes[rank].ballot == own.ballot)
#define has_answered(rank) (has_accepted(self) -> has_accepted(rank) : is_in_ballot(rank))

#if defined(PROOF)
#define may_suspect(rank) false
#elif defined(RELIABLE)
#define may_suspect(rank) (votes[rank].is_dead)
#else
#define may_suspect(rank) (rank != self)
#endif

#ifdef TIES_WIN
#define is_majority (count >= suspected)
#else
#define is_majority (count > suspected)
#endif

inline decide(members) {
  own.decided = members;
  first_decision = (first_decision == 0 -> members : first_decision);
  assert(own.decided == first_decision);
#ifdef RELIABLE
  assert(own.decided & (1 << self))
#endif
}

inline start_reading_anew() {
  next = 0; present = 0; count = 0; suspected = 0; highest = 0; highest_ballot = 0
}

inline catch_up(rank) {
  if
  :: votes[rank].decided != 0 -> decide(votes[rank].decided)
  :: else -> own.ballot = votes[rank].ballot
  fi;
  start_reading_anew()
}

inline note_accepted(rank) {
#ifndef IGNORES_ACCEPTED
  if
  :: votes[rank].accepted != 0 && (highest == 0 || votes[rank].accepted_ballot > highest_ballot) ->
     highest = votes[rank].accepted;
     highest_ballot = votes[rank].accepted_ballot
  :: else
  fi;
#endif
  next++
}

#define runs (own.has_joined && own.decided == 0)
#define follows (runs && coordinator != self)
#define reads (runs && coordinator == self && next < RANKS)
#define has_read_all (runs && coordinator == self && next == RANKS)

#ifdef FORGETS_DEAD_VOTES
#define can_read(rank) (!votes[rank].is_dead)
#else
#define can_read(rank) true
#endif

active [RANKS] proctype rank() {
  byte self = _pid;
  byte next, present, count, suspected, highest, highest_ballot;
  do
  :: d_step { !own.has_joined -> own.has_joined = true }
  :: atomic { deaths < DEATHS -> deaths++; own.is_dead = true; start_reading_anew(); break }
  :: own.decided != 0 -> break

  /* A follower. */
  :: d_step { follows && can_read(coordinator) && is_ahead(coordinator) -> catch_up(coordinator) }
  :: d_step {
       follows && proposals[own.ballot] != 0 && !has_accepted(self) ->
       own.accepted = proposals[own.ballot];
       own.accepted_ballot = own.ballot
     }
  :: d_step {
       follows && (votes[coordinator].is_dead || may_suspect(coordinator)) &&
       own.ballot < BALLOTS - 1 -> own.ballot++
     }

  /* A coordinator reads one vote. It blocks on a live rank that has not answered. */
  :: d_step { reads && can_read(next) && is_ahead(next) -> catch_up(next) }
  :: d_step { reads && may_suspect(next) -> suspected++; next++ }
  :: d_step { reads && may_suspect(next) && can_read(next) && !is_ahead(next) -> suspected++; note_accepted(next) }
  :: d_step { reads && votes[next].is_dead && can_read(next) && !is_ahead(next) -> note_accepted(next) }
  :: d_step { reads && !can_read(next) -> next++ }
  :: d_step {
       reads && !votes[next].is_dead && !is_ahead(next) && has_answered(next) ->
       present = present | (1 << next);
       count++;
       note_accepted(next)
     }

  /* It ends a phase. */
  :: d_step {
       has_read_all ->
       if
       :: is_majority && has_accepted(self) -> decide(own.accepted)
       :: is_majority && !has_accepted(self) ->
          own.accepted = (highest != 0 -> highest : present);
          own.accepted_ballot = own.ballot;
          proposals[own.ballot] = own.accepted
       :: else ->
#ifdef RELIABLE
          assert(false);
#endif
          skip
       fi;
       start_reading_anew()
     }
  od
}
