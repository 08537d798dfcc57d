#pragma once

#include <cstddef>
#include <cstdint>

#include "call/call.h"
#include "record/annotation.h"
#include "record/record.h"

namespace stretto::detail {

// Writes the issue of calls on one stream of one group to the record's file.
struct ChannelLogger {
  [[gnu::always_inline]] std::uint64_t issue(const Call& call, const Annotation& annotation,
                                             bool blocking, std::uint32_t part) const {
    const Op op = call.signature.op;
    const record::Issue issue = {
        .time = 0,
        .signature = call.signature,
        .in = call.in.count * (input_is_per_peer(op) ? size : 1),
        .out = call.out.count * (output_is_per_peer(op) ? size : 1),
        .tag = call.tag,
        .channel = channel,
        .lengths = {},
        .label_bytes = 0,
        .flags = static_cast<std::uint8_t>(blocking ? record::Issue::kBlocking : 0),
        .site = call.site.index(),
        .part = part};
    const bool plain = call.in.segments == nullptr && call.out.segments == nullptr &&
                       annotation.label.empty() && annotation.in_shape.size() < 2 &&
                       annotation.out_shape.size() < 2;
    return plain ? record->issue(issue) : issue_with_lists(issue, call, annotation);
  }

  [[gnu::noinline]] std::uint64_t issue_with_lists(record::Issue issue, const Call& call,
                                                   const Annotation& annotation) const;

  Record* record;
  std::uint32_t channel;
  std::size_t size;
};

}  // namespace stretto::detail
