// The memory of a solve, and a shelf on which it waits for the next call.
//
// A fit solves the same world hundreds of times. Laying the world out, and touching fresh pages of
// memory, would each cost about a tenth of every solve.

#pragma once

#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "layout.h"
#include "tape.h"

namespace irlnx {

template <class Real>
class Workspace {
 public:
  // The most bytes that the shelf holds, for each precision.
  static constexpr size_t kShelfBytes = size_t{1} << 27;

  // Puts a workspace back on the shelf if there is room, and otherwise frees it.
  struct Return {
    void operator()(Workspace* released) const {
      std::unique_ptr<Workspace> workspace(released);
      Shelf& kept = shelf();
      const std::lock_guard<std::mutex> lock(kept.mutex);
      size_t bytes = workspace->bytes();
      for (const auto& other : kept.idle) bytes += other->bytes();
      const bool has_room = bytes <= kShelfBytes && kept.idle.size() < kept.idle.capacity();
      if (has_room) kept.idle.push_back(std::move(workspace));
    }
  };

  using Loan = std::unique_ptr<Workspace, Return>;

  // Takes the workspace that was used last, or else makes one.
  static Loan borrow() {
    Shelf& kept = shelf();
    const std::lock_guard<std::mutex> lock(kept.mutex);
    if (kept.idle.empty()) return Loan(new Workspace);
    Loan loan(kept.idle.back().release());
    kept.idle.pop_back();
    return loan;
  }

  // Makes `layout` that of `world`, unless it already is. See `Layout::build` for the arguments.
  void lay_out(const World<Real>& world, bool layered, bool backwards) {
    const size_t n = world.n_transitions;
    const bool is_same =
        is_remembered_ && n_states_ == world.n_states && n_actions_ == world.n_actions &&
        layered_ == layered && (backwards_ || !backwards) && equals(pair_, world.pair, n) &&
        equals(target_, world.target, n) && equals(probability_, world.probability, n);
    if (is_same) return;
    is_remembered_ = false;
    layout.build(world, layered, backwards);
    most_transitions_ = std::max(most_transitions_, n);
    most_rows_ = std::max(most_rows_, layout.state.size());
    if (bytes() > kShelfBytes) return;
    n_states_ = world.n_states;
    n_actions_ = world.n_actions;
    layered_ = layered;
    backwards_ = backwards;
    pair_.assign(world.pair, world.pair + n);
    target_.assign(world.target, world.target + n);
    probability_.assign(world.probability, world.probability + n);
    is_remembered_ = true;
  }

  Layout<Real> layout;
  Tape<Real> tape;
  Buffer<Real> messages[2];  // A stage reads one of them and writes the other.

 private:
  struct Shelf {
    Shelf() { idle.reserve(256); }  // So that a return never allocates.

    std::mutex mutex;
    std::vector<std::unique_ptr<Workspace>> idle;
  };

  // The shelf is never destroyed, since a call may still be running while the process exits.
  static Shelf& shelf() {
    static auto* const only = new Shelf;
    return *only;
  }

  template <class T>
  static bool equals(const std::vector<T>& kept, const T* given, size_t count) {
    return kept.size() == count &&
           (count == 0 || std::memcmp(kept.data(), given, count * sizeof(T)) == 0);
  }

  // Estimates the memory held. The lists of integers take about 32 bytes for each transition and
  // row.
  size_t bytes() const {
    const size_t chances = layout.probability.capacity() * sizeof(layout.probability[0]);
    const size_t lists = 32 * (most_transitions_ + most_rows_);
    return chances + lists + tape.bytes() + messages[0].bytes() + messages[1].bytes();
  }

  size_t most_transitions_ = 0;
  size_t most_rows_ = 0;

  // A copy of what was laid out. An address would not do, since JAX reuses its buffers.
  bool is_remembered_ = false;
  int n_states_ = 0;
  int n_actions_ = 0;
  bool layered_ = false;
  bool backwards_ = false;
  std::vector<int32_t> pair_;
  std::vector<int32_t> target_;
  std::vector<Real> probability_;
};

}  // namespace irlnx
