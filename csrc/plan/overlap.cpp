#include "plan/overlap.h"

#include <algorithm>
#include <numeric>

#include "plan/call.h"

namespace torchops {
namespace {

// Decides whether the sum of stride[k] * i[k], for integers 0 <= i[k] <= most[k], can fall in a
// range. Tries the largest stride first, and only those i from which the rest can still get there.
class Search {
 public:
  void add(Index stride, Index most) {
    if (stride == 0 || most == 0) return;
    const auto at = std::find_if(terms_.begin(), terms_.end(),
                                 [&](const Term& term) { return term.stride <= stride; });
    if (at != terms_.end() && at->stride == stride) {
      at->most += most;
    } else {
      terms_.insert(at, {stride, most});
    }
  }

  bool may_reach(Index low, Index high) {
    Index reach = 0, divisor = 0;
    for (auto term = terms_.rbegin(); term != terms_.rend(); ++term) {
      term->reach_of_rest = reach;
      reach += term->stride * term->most;
      term->divisor = divisor = std::gcd(divisor, term->stride);
    }
    return from(0, low, high);
  }

 private:
  struct Term {
    Index stride, most;
    Index reach_of_rest = 0;
    Index divisor = 0;  // of this stride and the rest
  };

  bool from(size_t k, Index low, Index high) {
    low = std::max<Index>(low, 0);
    if (high < low) return false;
    if (low == 0) return true;
    if (k == terms_.size()) return false;
    const Term& term = terms_[k];
    if (round_up(low, term.divisor) > high) return false;
    const Index first = ceil_div(std::max<Index>(low - term.reach_of_rest, 0), term.stride);
    for (Index i = first; i <= std::min(term.most, high / term.stride); ++i) {
      if (--steps_left_ < 0 || from(k + 1, low - i * term.stride, high - i * term.stride)) {
        return true;
      }
    }
    return false;
  }

  std::vector<Term> terms_;
  Index steps_left_ = 1'000'000;
};

}  // namespace

// Counting b's elements from its last one makes its strides add to a's, not subtract.
bool may_overlap(const Region& a, const Region& b) {
  Search search;
  Index distance = b.address - a.address;
  for (const auto& span : a.spans) search.add(span.stride, span.size - 1);
  for (const auto& span : b.spans) {
    search.add(span.stride, span.size - 1);
    distance += span.stride * (span.size - 1);
  }
  return search.may_reach(distance - a.element + 1, distance + b.element - 1);
}

// Two different elements first differ along some axis. So for each axis, with those before it
// fixed, compare its first slice with all its others.
bool may_overlap_itself(const Region& region) {
  Region first = region;
  while (!first.spans.empty()) {
    Region others = first;
    const Region::Span axis = first.spans.back();
    first.spans.pop_back();
    others.address += axis.stride;
    others.spans.back().size -= 1;
    if (axis.size > 1 && may_overlap(first, others)) return true;
  }
  return false;
}

}  // namespace torchops
