// The backward steps of agents with a discount. See `kernels/discounted/stances.py`.

#pragma once

#include <vector>

#include "backup.h"
#include "job.h"

namespace irlnx {

// A discount over a resolute plan's times: `length` ratios, and then as many weights of the reward.
// At time t the plan has Q = reward_weight[t] * r + ratio[t] * E[V]. See `schedule.Schedule`.
template <class Number>
class Schedule {
 public:
  Schedule(int n_actions, Parameters<Number>& parameters, int first, int length)
      : parameters_(parameters),
        ratios_(first),
        weights_(first + length),
        expected_(n_actions),
        d_expected_(n_actions) {}

  // Tells whether the reward has no weight at this time. The plan then takes a plain maximum.
  bool is_weightless(int time) const { return parameters_.value(weights_ + time) == 0; }

  // Computes the plan's Q at one of its times, where V is a column of the later values.
  IRLNX_INLINE void action_values(const Block<Number>& block, int time, int column, Number* q) {
    const Number ratio = parameters_[ratios_ + time];
    const Number weight = parameters_[weights_ + time];
    block.expect(column, expected_.data());
    for (int a = 0; a < block.n_actions; a++)
      q[a] = weight * block.reward[a] + ratio * expected_[a];
  }

  // Takes the adjoint of the last call of `action_values`.
  IRLNX_INLINE void action_values_adjoint(const Block<Number>& block, int time, int column,
                                          const Number* d_q) {
    const Number ratio = parameters_[ratios_ + time];
    const Number weight = parameters_[weights_ + time];
    Number d_ratio(0);
    Number d_weight(0);
    for (int a = 0; a < block.n_actions; a++) {
      const Number d = d_q[a];
      d_ratio += d * expected_[a];
      d_weight += d * block.reward[a];
      block.d_reward[a] += weight * d;
      d_expected_[a] = ratio * d;
    }
    block.expect_adjoint(column, d_expected_.data());
    parameters_.add_adjoint(ratios_ + time, d_ratio);
    parameters_.add_adjoint(weights_ + time, d_weight);
  }

 private:
  Parameters<Number>& parameters_;
  int ratios_;
  int weights_;
  ByAction<Number> expected_;
  ByAction<Number> d_expected_;
};

// One plan, as a resolute or an exponential agent follows it. Its one column is V.
template <class Number>
class Plan final : public Recursion<Number> {
 public:
  Plan(const Schedule<Number>& schedule, Backup<Number>& backup)
      : schedule_(schedule), backup_(backup) {}

  void action_values(const Block<Number>& block, Number* q) override {
    schedule_.action_values(block, block.time, 0, q);
  }

  void action_values_adjoint(const Block<Number>& block, const Number* d_q) override {
    schedule_.action_values_adjoint(block, block.time, 0, d_q);
  }

  void back_up(const Block<Number>& block, const Number* q, int /*count*/, Number* now) override {
    now[0] = backup_.value(block, q, schedule_.is_weightless(block.time));
  }

  void back_up_adjoint(const Block<Number>& block, const Number* q, int /*count*/,
                       const Number* d_now, Number* d_q) override {
    backup_.value_adjoint(block, q, schedule_.is_weightless(block.time), d_now[0], d_q);
  }

 private:
  Schedule<Number> schedule_;
  Backup<Number>& backup_;
};

// A naive agent, who makes a new plan at every step. Column n is V in the plan that was made n + 1
// steps earlier. The last column also stands for all older plans, which gives a geometric tail.
template <class Number>
class Naive final : public Recursion<Number> {
 public:
  Naive(int n_actions, int n_offsets, const Schedule<Number>& schedule, Backup<Number>& backup)
      : last_(n_offsets - 1),
        present_(schedule),
        earlier_(schedule),
        backup_(backup),
        q_(n_actions),
        d_q_(n_actions) {}

  void action_values(const Block<Number>& block, Number* q) override {
    present_.action_values(block, 0, 0, q);
  }

  void action_values_adjoint(const Block<Number>& block, const Number* d_q) override {
    present_.action_values_adjoint(block, 0, 0, d_q);
  }

  void back_up(const Block<Number>& block, const Number* /*q*/, int count, Number* now) override {
    for (int age = 1; age <= count; age++) {
      earlier_.action_values(block, age, std::min(age, last_), q_.data());
      now[age - 1] = backup_.value(block, q_.data(), earlier_.is_weightless(age));
    }
  }

  void back_up_adjoint(const Block<Number>& block, const Number* /*q*/, int count,
                       const Number* d_now, Number* /*d_q*/) override {
    for (int age = 1; age <= count; age++) {
      const int column = std::min(age, last_);
      const bool is_hard = earlier_.is_weightless(age);
      earlier_.action_values(block, age, column, q_.data());
      d_q_.fill(Number(0));
      backup_.value_adjoint(block, q_.data(), is_hard, d_now[age - 1], d_q_.data());
      earlier_.action_values_adjoint(block, age, column, d_q_.data());
    }
  }

 private:
  int last_;
  Schedule<Number> present_;
  Schedule<Number> earlier_;
  Backup<Number>& backup_;
  ByAction<Number> q_;
  ByAction<Number> d_q_;
};

// The value of the later selves' policy under a discount that is a linear recurrence over some
// terms, each of which has a column. See `stances.Tabulated` and `stances.SumOfExponentials`.
//
// Its parameters are each term's weight, and then the tail's rate or each term's decay.
template <class Number>
class Evaluation {
 public:
  Evaluation(Parameters<Number>& parameters, int first, Terms terms, int first_column)
      : parameters_(parameters),
        weights_(first),
        rates_(first + terms.count),
        terms_(terms),
        first_column_(first_column) {}

  int n_terms() const { return terms_.count; }
  int parameters_end() const { return rates_ + (terms_.tabulated ? 1 : terms_.count); }

  // Computes the Q of a self with this discount.
  void action_values(const Block<Number>& block, Number* q) {
    const int summed = n_summed();
    worth_.resize(block.n_slots);
    for (int k = 0; k < block.n_slots; k++) {
      const Number* later = block.later + k * block.stride + first_column_;
      Number sum = later[0];
      for (int n = 1; n < summed; n++) sum += later[n];
      worth_[k] = sum;
    }
    block.expect(worth_.data(), 1, q);
    for (int a = 0; a < block.n_actions; a++) q[a] += block.reward[a];
  }

  void action_values_adjoint(const Block<Number>& block, const Number* d_q) {
    const int summed = n_summed();
    std::vector<Number>& d_worth = worth_;
    for (Number& d : d_worth) d = Number(0);
    for (int a = 0; a < block.n_actions; a++) block.d_reward[a] += d_q[a];
    block.expect_adjoint(d_q, d_worth.data(), 1);
    for (int k = 0; k < block.n_slots; k++) {
      Number* d_later = block.d_later + k * block.stride + first_column_;
      const Number d = d_worth[k];
      for (int n = 0; n < summed; n++) d_later[n] += d;
    }
  }

  // Computes those of its columns that are among the first `count`, for a self who collects
  // `payoff` and then reaches slot k with the probability `reach[k]`.
  void back_up(const Block<Number>& block, Number payoff, const Number* reach, int count,
               Number* now) const {
    const int n_slots = block.n_slots;
    const size_t stride = block.stride;
    for (int n = 0; n < std::min(terms_.count, count - first_column_); n++) {
      const Number* later = block.later + source(n);
      Number carried(0);
      for (int k = 0; k < n_slots; k++) carried += reach[k] * later[k * stride];
      now[first_column_ + n] = parameters_[weights_ + n] * payoff + discounted(n, carried);
    }
  }

  // Adds to `d_reach` and to the later values' adjoints, and returns the payoff's adjoint.
  Number back_up_adjoint(const Block<Number>& block, Number payoff, const Number* reach, int count,
                         const Number* d_now, Number* d_reach) {
    const int n_slots = block.n_slots;
    const size_t stride = block.stride;
    Number d_payoff(0);
    for (int n = 0; n < std::min(terms_.count, count - first_column_); n++) {
      const Number d = d_now[first_column_ + n];
      const Number d_carried = discounted(n, d);
      const Number* later = block.later + source(n);
      Number* d_later = block.d_later + source(n);
      Number carried(0);
      for (int k = 0; k < n_slots; k++) {
        const Number value = later[k * stride];
        const Number chance = reach[k];
        carried += chance * value;
        d_reach[k] += d_carried * value;
        d_later[k * stride] += d_carried * chance;
      }
      d_payoff += d * parameters_[weights_ + n];
      parameters_.add_adjoint(weights_ + n, d * payoff);
      if (!terms_.tabulated) {
        parameters_.add_adjoint(rates_ + n, Number(0) - d * carried);
      } else if (n == terms_.count - 1) {
        parameters_.add_adjoint(rates_, d * carried);
      }
    }
    return d_payoff;
  }

 private:
  // Returns how many terms add up to a state's value to the self one step earlier.
  int n_summed() const { return terms_.tabulated ? 1 : terms_.count; }

  // Returns the column of the later values that term n continues.
  int source(int n) const {
    return first_column_ + (terms_.tabulated ? std::min(n + 1, terms_.count - 1) : n);
  }

  // Discounts what term n carries over by one more step.
  IRLNX_INLINE Number discounted(int n, const Number& carried) const {
    if (!terms_.tabulated) return carried - parameters_[rates_ + n] * carried;
    return n == terms_.count - 1 ? parameters_[rates_] * carried : carried;
  }

  Parameters<Number>& parameters_;
  int weights_;
  int rates_;
  Terms terms_;
  int first_column_;
  std::vector<Number> worth_;  // Each successor's value to the present self.
};

// An agent who values what it predicts that its later selves will do. It is sophisticated if it has
// no believed discount. Otherwise it is partly naive, and expects them to act on that discount.
template <class Number>
class Sophisticated final : public Recursion<Number> {
 public:
  Sophisticated(int n_actions, Parameters<Number>& parameters, int first, Terms own, Terms believed,
                Backup<Number>& backup)
      : own_(parameters, first, own, 0),
        believed_(parameters, own_.parameters_end(), believed, own.count),
        backup_(backup),
        believed_q_(n_actions),
        d_believed_q_(n_actions),
        d_policy_(n_actions) {}

  void action_values(const Block<Number>& block, Number* q) override {
    own_.action_values(block, q);
  }

  void action_values_adjoint(const Block<Number>& block, const Number* d_q) override {
    own_.action_values_adjoint(block, d_q);
  }

  void back_up(const Block<Number>& block, const Number* q, int count, Number* now) override {
    const Number payoff = backup_.payoff(block, predict(block, q));
    own_.back_up(block, payoff, reach_.data(), count, now);
    if (is_mistaken()) believed_.back_up(block, payoff, reach_.data(), count, now);
  }

  void back_up_adjoint(const Block<Number>& block, const Number* q, int count, const Number* d_now,
                       Number* d_q) override {
    const Number* policy = predict(block, q);
    const Number payoff = backup_.payoff(block, policy);
    d_reach_.assign(block.n_slots, Number(0));
    Number* const d_reach = d_reach_.data();
    Number d_payoff = own_.back_up_adjoint(block, payoff, reach_.data(), count, d_now, d_reach);
    if (is_mistaken()) {
      d_payoff += believed_.back_up_adjoint(block, payoff, reach_.data(), count, d_now, d_reach);
    }
    block.expect(d_reach, 1, d_policy_.data());
    backup_.payoff_adjoint(block, policy, d_payoff, d_policy_.data());
    if (!is_mistaken()) return backup_.policy_adjoint(d_policy_.data(), d_q);
    d_believed_q_.fill(Number(0));
    backup_.policy_adjoint(d_policy_.data(), d_believed_q_.data());
    believed_.action_values_adjoint(block, d_believed_q_.data());
  }

 private:
  bool is_mistaken() const { return believed_.n_terms() > 0; }

  // Returns the policy that earlier selves expect here, and finds its chance of reaching each slot.
  const Number* predict(const Block<Number>& block, const Number* q) {
    if (is_mistaken()) {
      believed_.action_values(block, believed_q_.data());
      q = believed_q_.data();
    }
    const Number* policy = backup_.policy(block, q, block.reward);
    reach_.assign(block.n_slots, Number(0));
    block.expect_adjoint(policy, reach_.data(), 1);  // It multiplies by the transposed matrix.
    return policy;
  }

  Evaluation<Number> own_;
  Evaluation<Number> believed_;
  Backup<Number>& backup_;
  ByAction<Number> believed_q_;
  ByAction<Number> d_believed_q_;
  ByAction<Number> d_policy_;
  std::vector<Number> reach_;
  std::vector<Number> d_reach_;
};

}  // namespace irlnx
