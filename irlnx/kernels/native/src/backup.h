// How a later self chooses from its Q, and the state's value. See `kernels/backups.py`.

#pragma once

#include "softmax.h"

namespace irlnx {

// All three backups. The sharpness is the later selves' inverse temperature, and is infinite for
// the max backup, so that one compiled program serves every stage of annealing.
template <class Number>
class Backup {
 public:
  using Real = typename Number::Real;

  Backup(int n_actions, Parameters<Number>& parameters, int sharpness_at, bool is_boltzmann)
      : parameters_(parameters),
        sharpness_at_(sharpness_at),
        is_boltzmann_(is_boltzmann),
        own_(n_actions),
        uniform_(n_actions) {}

  // Offers the softmax of `q` at parameter `beta_at`, so that it need not be computed twice.
  void share(const Number* q, const Softmax<Number>& softmax, int beta_at) {
    const bool is_same = parameters_.value(beta_at) == parameters_.value(sharpness_at_) &&
                         parameters_.tangent(beta_at) == parameters_.tangent(sharpness_at_);
    shared_q_ = is_same ? q : nullptr;
    shared_ = &softmax;
  }

  void stop_sharing() { shared_q_ = nullptr; }

  // Returns the state's value V. `is_hard` asks for max Q, whatever the backup.
  Number value(const Block<Number>& block, const Number* q, bool is_hard) {
    if (is_hard || is_greedy()) return maximum(block, q);
    const Softmax<Number>& softmax = softmax_of(block, q);
    if (is_boltzmann_) return Number(softmax.top) + softmax.mean_gap();
    return Number(softmax.top) + log(softmax.total) / softmax.beta;
  }

  void value_adjoint(const Block<Number>& block, const Number* q, bool is_hard, Number d_value,
                     Number* d_q) {
    const bool is_max = is_hard || is_greedy();
    const Number* policy = is_max ? ties(block, q) : softmax_of(block, q).policy.data();
    for (int a = 0; a < block.n_actions; a++) d_q[a] += d_value * policy[a];
    if (is_max || !(is_boltzmann_ || parameters_.are_learnt())) return;
    const Softmax<Number>& softmax = *last_;
    const Number mean = softmax.mean_gap();
    if (is_boltzmann_) {
      const auto d_logit = [&](int a) { return d_value * policy[a] * (softmax.gap[a] - mean); };
      parameters_.add_adjoint(sharpness_at_, softmax.logits_adjoint(d_logit, d_q));
    } else {
      parameters_.add_adjoint(sharpness_at_, Number(0) - d_value * bonus() / softmax.beta);
    }
  }

  // Returns the later self's policy. Q = size + rest may cancel, so a greedy self takes Q to be
  // uncertain in proportion to |size| + |rest|, where `size` is usually the reward.
  const Number* policy(const Block<Number>& block, const Number* q, const Number* size) {
    if (!is_greedy()) return softmax_of(block, q).policy.data();
    const auto slack = [&](int a) {
      return Lanes<Real>(kTolerance) * (abs(primal(size[a])) + abs(primal(q[a]) - primal(size[a])));
    };
    for (int a = 0; a < block.n_actions; a++) uniform_[a] = Number(primal(q[a]) - slack(a));
    const Lanes<Real> floor = highest(block, uniform_.data());
    return uniform_over(block, [&](int a) { return primal(q[a]) + slack(a) >= floor; });
  }

  // Takes the adjoint of the last call of `policy`. A greedy policy has no derivative.
  void policy_adjoint(const Number* d_policy, Number* d_q) {
    if (is_greedy()) return;
    const ByAction<Number>& policy = last_->policy;
    Number mean(0);
    for (int a = 0; a < last_->n_actions; a++) mean += policy[a] * d_policy[a];
    const auto d_logit = [&](int a) { return policy[a] * (d_policy[a] - mean); };
    parameters_.add_adjoint(sharpness_at_, last_->logits_adjoint(d_logit, d_q));
  }

  // Returns what a later self collects by playing `policy`, the last that was computed: its
  // expected reward, and under the soft backup its entropy / beta.
  Number payoff(const Block<Number>& block, const Number* policy) const {
    Number sum = has_bonus() ? bonus() : Number(0);
    for (int a = 0; a < block.n_actions; a++) sum += policy[a] * block.reward[a];
    return sum;
  }

  void payoff_adjoint(const Block<Number>& block, const Number* policy, Number d_payoff,
                      Number* d_policy) {
    for (int a = 0; a < block.n_actions; a++) {
      d_policy[a] += d_payoff * block.reward[a];
      block.d_reward[a] += d_payoff * policy[a];
    }
    if (!has_bonus()) return;
    // The bonus's slope in the policy is -gap, but for a constant that normalising cancels.
    for (int a = 0; a < block.n_actions; a++) d_policy[a] -= d_payoff * last_->gap[a];
    if (!parameters_.are_learnt()) return;
    parameters_.add_adjoint(sharpness_at_, Number(0) - d_payoff * bonus() / last_->beta);
  }

 private:
  // The relative gap within which values tie: machine epsilon to the power 5/6.
  static constexpr Real kTolerance = sizeof(Real) == 4 ? 1.699254452e-06 : 9.02333029e-14;

  bool is_greedy() const { return std::isinf(parameters_.value(sharpness_at_)); }
  bool has_bonus() const { return !is_boltzmann_ && !is_greedy(); }

  // Returns the entropy of the last softmax, divided by its inverse temperature.
  IRLNX_INLINE Number bonus() const { return log(last_->total) / last_->beta - last_->mean_gap(); }

  IRLNX_INLINE const Softmax<Number>& softmax_of(const Block<Number>& block, const Number* q) {
    if (q == shared_q_) {
      last_ = shared_;
    } else {
      own_.compute(block, q, parameters_, sharpness_at_);
      last_ = &own_;
    }
    return *last_;
  }

  // Returns max Q. Its tangent is the mean tangent of the actions that tie for it.
  IRLNX_INLINE Number maximum(const Block<Number>& block, const Number* q) {
    Lanes<Real> top = highest(block, q);
    for (int a = 0; a < block.n_actions; a++) {
      top += Lanes<Real>(0) * primal(q[a]);  // Or an overflow could go unnoticed.
    }
    Lanes<Real> tangent(0);
    if constexpr (kPlanes<Number> > 1) {
      const Number* best = ties(block, q);
      for (int a = 0; a < block.n_actions; a++) tangent += best[a].value * q[a].tangent;
    }
    return make_number<Number>(top, tangent);
  }

  // Returns the uniform distribution over the actions that tie for max Q.
  const Number* ties(const Block<Number>& block, const Number* q) {
    const Lanes<Real> top = highest(block, q);
    const Lanes<Real> floor = top - Lanes<Real>(kTolerance) * abs(top);
    return uniform_over(block, [&](int a) { return primal(q[a]) >= floor; });
  }

  template <class IsBest>
  IRLNX_INLINE const Number* uniform_over(const Block<Number>& block, const IsBest& is_best) {
    const int n_actions = block.n_actions;
    const Lanes<Real> zero(0);
    Number* const uniform = uniform_.data();
    Lanes<Real> count(0);
    for (int a = 0; a < n_actions; a++) {
      const auto mark = select(block.allows(a), select(is_best(a), Lanes<Real>(1), zero), zero);
      uniform[a] = Number(mark);
      count += mark;
    }
    const Lanes<Real> share = Lanes<Real>(1) / count;
    for (int a = 0; a < n_actions; a++) uniform[a] = share * uniform[a];
    return uniform;
  }

  Parameters<Number>& parameters_;
  int sharpness_at_;
  bool is_boltzmann_;
  Softmax<Number> own_;
  ByAction<Number> uniform_;
  const Softmax<Number>* last_ = nullptr;
  const Softmax<Number>* shared_ = nullptr;
  const Number* shared_q_ = nullptr;
};

}  // namespace irlnx
