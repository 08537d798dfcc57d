#pragma once

#include "call/call.h"
#include "sched/state_machine.h"
#include "transport/shm/channel.h"

// Small calls that share one round: the tensors of a coalesced call, and asynchronous calls that
// have queued up behind a late peer.
//
// A rank that posts a small call may append the calls that it will run next to its buffer, each
// with its signature, count, call site and input. It says so in its header, with the round's
// number, so that an earlier offer is never taken for a new one. When the round has arrived, each
// rank that made an offer finds the longest run of calls that every rank has offered alike. All of
// them compare the same lists, so all find the same run, and it is empty if any rank made no offer.
// Those calls then finish, each in its own turn, from the peers' buffers and with no round. The
// buffers stay valid, because this rank posts nothing until it has finished them all. Every other
// call gets a round of its own later, so a mismatch is reported just as it would have been.
//
// A call may thus succeed on one rank, and still fail on another if the group fails before its turn
// there. An input is copied before the call's turn, so an offer ends before any call whose input an
// earlier one of the round may write.

namespace stretto::detail {

// Call it between staging and posting a call's first round. `first` is that call, `calls` is its
// sequence, and `machine` is the state machine that runs them.
void offer_piggyback(Channel& channel, const Call& first, const CallSequence& calls,
                     const StateMachine& machine);

// Call it when that round has arrived, and its headers agree.
void agree_on_piggyback(Channel& channel);

// Finishes the channel's next call, if an earlier round has carried it.
bool finish_if_piggybacked(Channel& channel, const Call& call);

}  // namespace stretto::detail
