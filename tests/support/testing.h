#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>
#include <vector>

#include "base/text.h"
#include "support/processes.h"
#include "support/ranks.h"
#include "support/setting.h"

namespace stretto::test {

using detail::cat;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;
using Floats = std::vector<float>;

// Checks that `body` throws this kind of error, and returns its message.
inline std::string message_of(ErrorKind kind, const std::function<void()>& body) {
  const Error error = error_of(body);
  EXPECT_EQ(error.kind(), kind) << error.what();
  return error.what();
}

// The lines after it are about call sites.
inline std::string first_line_of(ErrorKind kind, const std::function<void()>& body) {
  const std::string message = message_of(kind, body);
  return message.substr(0, message.find('\n'));
}

// Sums one float, with all ranks giving 1.
inline float count_ranks(Group& group) {
  Floats one = {1};
  group.all_reduce(one, one);
  return one[0];
}

}  // namespace stretto::test
