// One backward step in one block of states: what it is given, and the interface that takes it.
//
// A name that begins with `d_` is an adjoint: the derivative of the call's result in that quantity.
// A function whose name ends in `_adjoint` adds to the adjoints of its namesake's inputs.

#pragma once

#include <algorithm>
#include <vector>

#include "layout.h"
#include "numbers.h"

namespace irlnx {

// One member's parameters, and one thread's running sums of their adjoints.
template <class Number>
class Parameters {
 public:
  using Real = typename Number::Real;

  Parameters(size_t count, bool are_learnt)
      : are_learnt_(are_learnt),
        adjoints_(are_learnt ? count : 0),
        is_touched_(adjoints_.size(), 0) {}

  void point_at(const Real* values, const Real* tangents) {
    values_ = values;
    tangents_ = tangents;
  }

  Real value(int i) const { return values_[i]; }
  Real tangent(int i) const { return tangents_ ? tangents_[i] : 0; }

  IRLNX_INLINE Number operator[](int i) const {
    return make_number<Number>(Lanes<Real>(value(i)), Lanes<Real>(tangent(i)));
  }

  // Whether the caller wants their gradient. If not, work that serves only that can be skipped.
  bool are_learnt() const { return are_learnt_; }

  IRLNX_INLINE void add_adjoint(int i, const Number& d_parameter) {
    if (!are_learnt_) return;
    if (!is_touched_[i]) touch(i);
    adjoints_[i] += answer(d_parameter);
  }

  // Adds the running sums to `gradient`, and resets them. A step touches few of the parameters.
  void flush(double* gradient) {
    for (const int i : touched_) {
      gradient[i] += adjoints_[i].sum();
      is_touched_[i] = 0;
    }
    touched_.clear();
  }

 private:
  __attribute__((noinline)) void touch(int i) {
    is_touched_[i] = 1;
    touched_.push_back(i);
    adjoints_[i] = Lanes<Real>(0);
  }

  bool are_learnt_;
  const Real* values_ = nullptr;
  const Real* tangents_ = nullptr;
  std::vector<Lanes<Real>> adjoints_;
  std::vector<int> is_touched_;
  std::vector<int> touched_;
};

// A block of states at one time. Each state carries some columns of values from step to step.
template <class Number>
struct Block {
  using Real = typename Number::Real;

  int time;
  int n_actions;
  // For each action of whole tiles, 0 where it is allowed and -inf where it is not. A terminal
  // state allows its first action, which pays nothing.
  const Lanes<Real>* barrier;
  const Mask<Real>* terminal;
  const Number* reward;  // [A]. It is zero where an action is not allowed.
  Number* d_reward;

  // The transitions, as `Layout` describes them.
  int n_slots;
  const uint32_t* first_outcome;
  const Outcome* outcomes;
  const typename Layout<Real>::Chances* probability;

  int stride;     // The distance between slots in the next two arrays.
  Number* later;  // [slots, stride]: each successor's columns, one step later.
  Number* d_later;

  IRLNX_INLINE Mask<Real> allows(int action) const { return barrier[action] == Lanes<Real>(0); }

  // Calls `visit(slot, probability)` for each outcome of an action.
  template <class Visit>
  IRLNX_INLINE void for_each_outcome(int action, const Visit& visit) const {
    const int tile = action / kTile;
    const int a = action % kTile;
    for (size_t i = first_outcome[tile], end = first_outcome[tile + 1]; i < end; i++) {
      if (outcomes[i].actions >> a & 1) visit(outcomes[i].slot, chance(i, a));
    }
  }

  // Computes each action's expectation of a value for each slot, `by_slot[slot * spacing]`.
  void expect(const Number* by_slot, size_t spacing, Number* expected) const {
    for (int tile = 0; tile * kTile < n_actions; tile++, expected += kTile) {
      Number sums[kTile] = {Number(0), Number(0), Number(0), Number(0)};
      for (size_t i = first_outcome[tile], end = first_outcome[tile + 1]; i < end; i++) {
        const Number value = by_slot[outcomes[i].slot * spacing];
        sums[0] += chance(i, 0) * value;
        sums[1] += chance(i, 1) * value;
        sums[2] += chance(i, 2) * value;
        sums[3] += chance(i, 3) * value;
      }
      expected[0] = sums[0];
      expected[1] = sums[1];
      expected[2] = sums[2];
      expected[3] = sums[3];
    }
  }

  void expect_adjoint(const Number* d_expected, Number* d_by_slot, size_t spacing) const {
    for (int tile = 0; tile * kTile < n_actions; tile++, d_expected += kTile) {
      const Number d[kTile] = {d_expected[0], d_expected[1], d_expected[2], d_expected[3]};
      for (size_t i = first_outcome[tile], end = first_outcome[tile + 1]; i < end; i++) {
        Number& d_value = d_by_slot[outcomes[i].slot * spacing];
        d_value = (d_value + chance(i, 0) * d[0] + chance(i, 1) * d[1]) +
                  (chance(i, 2) * d[2] + chance(i, 3) * d[3]);
      }
    }
  }

  // Computes each action's expectation of one column of the later values.
  IRLNX_INLINE void expect(int column, Number* expected) const {
    expect(later + column, stride, expected);
  }

  IRLNX_INLINE void expect_adjoint(int column, const Number* d_expected) const {
    expect_adjoint(d_expected, d_later + column, stride);
  }

 private:
  IRLNX_INLINE Lanes<Real> chance(size_t outcome, int a) const {
    return Lanes<Real>::load(probability[outcome].of[a]);
  }
};

// A number for each action, and zeros after them up to a whole number of tiles.
template <class Number>
class ByAction {
 public:
  explicit ByAction(int n_actions) : numbers_(size_t(tiles_for(n_actions)) * kTile, Number(0)) {}

  IRLNX_INLINE Number* data() { return numbers_.data(); }
  IRLNX_INLINE const Number* data() const { return numbers_.data(); }
  IRLNX_INLINE Number& operator[](int a) { return numbers_[a]; }
  IRLNX_INLINE const Number& operator[](int a) const { return numbers_[a]; }

  IRLNX_INLINE void fill(const Number& x) {
    for (Number& each : numbers_) each = x;
  }

 private:
  std::vector<Number> numbers_;
};

// The rule by which a kind of agent values states. Each thread has its own, since it has scratch.
//
// A step calls `action_values` and then `back_up`. Its adjoint calls `action_values` again, and
// then the two adjoints in reverse order. So only the columns need be kept from the forward pass.
template <class Number>
class Recursion {
 public:
  using Real = typename Number::Real;

  virtual ~Recursion() = default;

  // Returns the value of every column once the episode has ended.
  virtual Real ended() const { return 0; }

  // Computes the Q [A] of the self who acts in the block. It is finite if an action is not allowed.
  virtual void action_values(const Block<Number>& block, Number* q) = 0;
  virtual void action_values_adjoint(const Block<Number>& block, const Number* d_q) = 0;

  // Computes the first `count` of the block's own columns, which the step before will read.
  virtual void back_up(const Block<Number>& block, const Number* q, int count, Number* now) = 0;
  virtual void back_up_adjoint(const Block<Number>& block, const Number* q, int count,
                               const Number* d_now, Number* d_q) = 0;
};

}  // namespace irlnx
