// The backward steps of agents with a built-in aggregator: the generalised Bellman equation.
//
// A state's columns are its expected statistic. See `kernels/aggregated/generalised_bellman.py`,
// and `irlnx/aggregators` for each statistic. A sum needs none, since it is solved as a discount.

#pragma once

#include <vector>

#include "backup.h"
#include "job.h"

namespace irlnx {

// What the statistics share. A state's statistic is the policy's mixture of its actions'.
//
// The parameters are the rewards' typical size, against which ties are judged, the width over which
// a maximum is smoothed, and then the aggregator's own, if it has one.
template <class Number>
class Statistic : public Recursion<Number> {
 public:
  Statistic(int n_actions, Parameters<Number>& parameters, int first, Backup<Number>& backup)
      : parameters_(parameters),
        width_at_(first + 1),
        own_at_(first + 2),
        by_action_(kMostColumns * n_actions),
        d_by_action_(kMostColumns * n_actions, Number(0)),
        size_at_(first),
        backup_(backup),
        size_(n_actions),
        d_policy_(n_actions) {}

  void back_up(const Block<Number>& block, const Number* q, int count, Number* now) final {
    mix(block.n_actions, policy(block, q), count, now);
    for (int c = 0; c < count; c++) now[c] = select(*block.terminal, Number(this->ended()), now[c]);
  }

  void back_up_adjoint(const Block<Number>& block, const Number* q, int count, const Number* d_now,
                       Number* d_q) final {
    Number d_mixed[kMostColumns];
    for (int c = 0; c < count; c++) d_mixed[c] = select(*block.terminal, Number(0), d_now[c]);
    mix_adjoint(block.n_actions, policy(block, q), count, d_mixed, d_policy_.data());
    backup_.policy_adjoint(d_policy_.data(), d_q);
  }

 protected:
  static constexpr int kMostColumns = 3;

  Number* of_action(int a) { return &by_action_[kMostColumns * a]; }
  Number* d_of_action(int a) { return &d_by_action_[kMostColumns * a]; }

  // Returns the adjoint that `back_up_adjoint` left for a column of an action, and resets it.
  IRLNX_INLINE Number take_adjoint(int a, int column) {
    const Number d = d_of_action(a)[column];
    d_of_action(a)[column] = Number(0);
    return d;
  }

  // Averages the actions' statistics under the policy, one column at a time.
  virtual void mix(int n_actions, const Number* policy, int count, Number* mixed) {
    for (int c = 0; c < count; c++) {
      Number sum(0);
      for (int a = 0; a < n_actions; a++) sum += policy[a] * of_action(a)[c];
      mixed[c] = sum;
    }
  }

  // Sets the adjoints of the policy and of the actions' statistics.
  virtual void mix_adjoint(int n_actions, const Number* policy, int count, const Number* d_mixed,
                           Number* d_policy) {
    for (int a = 0; a < n_actions; a++) {
      Number sum(0);
      for (int c = 0; c < count; c++) {
        sum += d_mixed[c] * of_action(a)[c];
        d_of_action(a)[c] = d_mixed[c] * policy[a];
      }
      d_policy[a] = sum;
    }
  }

  Parameters<Number>& parameters_;
  int width_at_;
  int own_at_;

 private:
  const Number* policy(const Block<Number>& block, const Number* q) {
    for (Number& size : size_) size = parameters_[size_at_];
    return backup_.policy(block, q, size_.data());
  }

  std::vector<Number> by_action_;
  std::vector<Number> d_by_action_;
  int size_at_;
  Backup<Number>& backup_;
  std::vector<Number> size_;
  std::vector<Number> d_policy_;
};

// The mean. Its columns are the number of rewards and their sum.
template <class Number>
class Mean final : public Statistic<Number> {
 public:
  Mean(int n_actions, Parameters<Number>& parameters, int first, Backup<Number>& backup)
      : Statistic<Number>(n_actions, parameters, first, backup),
        counts_(n_actions),
        sums_(n_actions),
        d_counts_(n_actions),
        d_sums_(n_actions) {}

  void action_values(const Block<Number>& block, Number* q) override {
    block.expect(0, counts_.data());
    block.expect(1, sums_.data());
    for (int a = 0; a < block.n_actions; a++) {
      Number* statistic = this->of_action(a);
      statistic[0] = Number(1) + counts_[a];
      statistic[1] = block.reward[a] + sums_[a];
      q[a] = statistic[1] / statistic[0];
    }
  }

  void action_values_adjoint(const Block<Number>& block, const Number* d_q) override {
    for (int a = 0; a < block.n_actions; a++) {
      const Number* statistic = this->of_action(a);
      const Number share = d_q[a] / statistic[0];
      d_counts_[a] = this->take_adjoint(a, 0) - share * statistic[1] / statistic[0];
      d_sums_[a] = this->take_adjoint(a, 1) + share;
      block.d_reward[a] += d_sums_[a];
    }
    block.expect_adjoint(0, d_counts_.data());
    block.expect_adjoint(1, d_sums_.data());
  }

 private:
  ByAction<Number> counts_;  // The expected columns after each action.
  ByAction<Number> sums_;
  ByAction<Number> d_counts_;
  ByAction<Number> d_sums_;
};

// The discounted maximum or minimum, whose parameter is gamma. Its one column is the largest of
// `sign` times the rewards, where `sign` is 1 for the maximum and -1 for the minimum. A
// reward may be infinite. An infinite Q is then replaced by a huge one, as `aggregation.bounded`
// does.
template <class Number>
class Extreme final : public Statistic<Number> {
 public:
  using Real = typename Number::Real;

  Extreme(int n_actions, Parameters<Number>& parameters, int first, Backup<Number>& backup,
          Real sign)
      : Statistic<Number>(n_actions, parameters, first, backup),
        sign_(sign),
        infinity_(n_actions) {}

  Real ended() const override { return -std::numeric_limits<Real>::infinity(); }

  void action_values(const Block<Number>& block, Number* q) override {
    const Lanes<Real> zero(0);
    for (int a = 0; a < block.n_actions; a++) {
      const Number reward = sign_ * block.reward[a];
      Number sum(0);
      block.for_each_outcome(a, [&](int k, const Lanes<Real>& p) {
        sum += select(p > zero, p * update(reward, block.later[k * block.stride]).value, Number(0));
      });
      const Mask<Real> finite = is_finite(primal(sum));
      this->of_action(a)[0] = select(finite, sum, Number(0));
      infinity_[a] = select(finite, zero, primal(sum));
      const Lanes<Real> bound = select(infinity_[a] > zero, Lanes<Real>(kHuge<Real>),
                                       at_least(infinity_[a], Lanes<Real>(-kHuge<Real>)));
      q[a] = sign_ * select(finite, sum, Number(bound));
    }
  }

  void action_values_adjoint(const Block<Number>& block, const Number* d_q) override {
    const Number gamma = this->parameters_[this->own_at_];
    Number d_gamma(0);
    Number d_width(0);
    for (int a = 0; a < block.n_actions; a++) {
      const Number reward = sign_ * block.reward[a];
      const Number d_sum =
          select(is_finite(infinity_[a]), sign_ * d_q[a] + this->take_adjoint(a, 0), Number(0));
      block.for_each_outcome(a, [&](int k, const auto& p) {
        const Update found = update(reward, block.later[k * block.stride]);
        const Number d = p * d_sum;
        const Number d_rival = d * found.rival_share;
        block.d_reward[a] += sign_ * (d - d_rival);
        block.d_later[k * block.stride] += gamma * d_rival;
        d_gamma += d_rival * found.later;
        d_width += d * found.width_slope;
      });
    }
    this->parameters_.add_adjoint(this->own_at_, d_gamma);
    this->parameters_.add_adjoint(this->width_at_, d_width);
  }

 private:
  // The larger of a reward and its rival, which is gamma times the later maximum.
  struct Update {
    Number value;
    Number rival_share;  // The value's slope in the rival. The rest is its slope in the reward.
    Number width_slope;
    Number later;  // The later maximum, or zero if that is infinite.
  };

  IRLNX_INLINE static Mask<Real> is_finite(const Lanes<Real>& x) { return x - x == Lanes<Real>(0); }

  IRLNX_INLINE Update update(const Number& reward, const Number& statistic) const {
    const Number zero(0);
    const Number one(1);
    const Mask<Real> is_bounded = is_finite(primal(statistic));
    const Number later = select(is_bounded, statistic, zero);
    const Number rival =
        select(is_bounded, this->parameters_[this->own_at_] * later, Number(primal(statistic)));
    const Mask<Real> wins = primal(rival) > primal(reward);
    Update found{select(wins, rival, reward), select(wins, one, zero), zero, later};
    const Number behind = select(wins, reward, rival) - found.value;
    if (this->parameters_.value(this->width_at_) == 0) {
      const Mask<Real> ties = primal(behind) == Lanes<Real>(0);
      found.rival_share = select(ties, Number(0.5), found.rival_share);
      found.value += select(ties, Number(0.5) * behind, zero);
      return found;
    }
    const Number width = this->parameters_[this->width_at_];
    const Lanes<Real> far(-1000);
    const Number logit =
        select(is_finite(primal(behind)), at_least(behind / width, far), Number(far));
    const Number odds = exp(logit);
    const Number softening = log(one + odds);
    const Number lower_share = odds / (one + odds);
    found.value += width * softening;
    found.rival_share = select(wins, one - lower_share, lower_share);
    found.width_slope = softening - logit * lower_share;
    return found;
  }

  // Averages the finite statistics, and adds any infinite one that has a chance.
  void mix(int n_actions, const Number* policy, int count, Number* mixed) override {
    Statistic<Number>::mix(n_actions, policy, count, mixed);
    const Lanes<Real> zero(0);
    for (int a = 0; a < n_actions; a++) {
      mixed[0] += Number(select(primal(policy[a]) > zero, infinity_[a], zero));
    }
  }

  Lanes<Real> sign_;
  std::vector<Lanes<Real>> infinity_;  // Each action's statistic if it is infinite, and else zero.
};

// The variance, or the Sharpe ratio, whose parameter is its eps. The columns are the number of
// rewards, their mean, and the sum of their squared deviations. They are averaged by pooling.
template <class Number>
class Variance final : public Statistic<Number> {
 public:
  using Real = typename Number::Real;

  Variance(int n_actions, Parameters<Number>& parameters, int first, Backup<Number>& backup,
           bool is_sharpe)
      : Statistic<Number>(n_actions, parameters, first, backup),
        is_sharpe_(is_sharpe),
        pooled_(n_actions) {}

  void action_values(const Block<Number>& block, Number* q) override {
    for (int a = 0; a < block.n_actions; a++) {
      const Moments later = pool([&](const auto& visit) {
        block.for_each_outcome(
            a, [&](int k, const auto& p) { visit(p, block.later + k * block.stride); });
      });
      // This is Welford's update.
      const Number count = later.count + Number(1);
      const Number inverse = Number(1) / count;
      const Number step = (block.reward[a] - later.mean) * inverse;
      const Number mean = later.mean + step;
      const Number squares = later.squares + later.count * count * step * step;
      const Number variance = squares * inverse;
      q[a] = is_sharpe_ ? mean / sqrt(variance + this->parameters_[this->own_at_]) : variance;
      pooled_[a] = later;
      Number* statistic = this->of_action(a);
      statistic[0] = count;
      statistic[1] = mean;
      statistic[2] = squares;
    }
  }

  void action_values_adjoint(const Block<Number>& block, const Number* d_q) override {
    for (int a = 0; a < block.n_actions; a++) {
      const Moments later = pooled_[a];
      const Number* statistic = this->of_action(a);
      const Number count = statistic[0];
      const Number inverse = Number(1) / count;
      const Number variance = statistic[2] * inverse;
      Moments d{this->take_adjoint(a, 0), this->take_adjoint(a, 1), this->take_adjoint(a, 2)};

      Number d_variance = d_q[a];
      if (is_sharpe_) {
        const Number precision = Number(1) / sqrt(variance + this->parameters_[this->own_at_]);
        const Number d_mean = d_q[a] * precision;
        d.mean += d_mean;
        d_variance = Number(-0.5) * d_mean * (statistic[1] * precision) * precision;
        this->parameters_.add_adjoint(this->own_at_, d_variance);
      }
      d.squares += d_variance * inverse;
      d.count -= d_variance * inverse * variance;

      const Number step = (block.reward[a] - later.mean) * inverse;
      const Number d_reward = d.mean * inverse + Number(2) * d.squares * later.count * step;
      block.d_reward[a] += d_reward;
      d.count += (d.squares * (later.count + count) * step - d_reward) * step;
      d.mean -= d_reward;

      const PoolAdjoint adjoint(later, d);
      block.for_each_outcome(a, [&](int k, const auto& p) {
        adjoint.add(p, block.later + k * block.stride, block.d_later + k * block.stride);
      });
    }
  }

 private:
  struct Moments {
    Number count;
    Number mean;
    Number squares;
  };

  IRLNX_INLINE static Number per(const Number& total, const Number& count) {
    return total / select(primal(count) > Lanes<Real>(0), count, Number(1));
  }

  // Pools a mixture of statistics. `for_each(visit)` calls `visit(weight, statistic)` for each.
  template <class ForEach>
  IRLNX_INLINE static Moments pool(const ForEach& for_each) {
    Number count(0);
    Number total(0);
    for_each([&](const auto& weight, const Number* one) {
      const Number share = weight * one[0];
      count += share;
      total += share * one[1];
    });
    const Number mean = per(total, count);
    Number squares(0);
    for_each([&](const auto& weight, const Number* one) {
      const Number deviation = one[1] - mean;
      squares += weight * (one[2] + one[0] * deviation * deviation);
    });
    return {count, mean, squares};
  }

  // The adjoint of `pool`. The pooled mean minimises the squares, so they have no slope in it.
  struct PoolAdjoint {
    IRLNX_INLINE PoolAdjoint(const Moments& pooled, const Moments& d_pooled)
        : mean(pooled.mean), d(d_pooled), d_total(per(d_pooled.mean, pooled.count)) {}

    // Adds to the adjoint of one statistic in the mixture, and returns that of its weight.
    template <class Weight>
    IRLNX_INLINE Number add(const Weight& weight, const Number* one, Number* d_one) const {
      const Number count = one[0];
      const Number deviation = one[1] - mean;
      const Number pull = d_total + d.squares * deviation;
      const Number d_share = d.count + pull * deviation;
      const Number d_weight = count * d_share + d.squares * one[2];
      d_one[0] += weight * d_share;
      d_one[1] += weight * (count * (pull + d.squares * deviation));
      d_one[2] += weight * d.squares;
      return d_weight;
    }

    Number mean;
    Moments d;
    Number d_total;
  };

  Moments pool_actions(int n_actions, const Number* policy) {
    return pool([&](const auto& visit) {
      for (int a = 0; a < n_actions; a++) visit(policy[a], this->of_action(a));
    });
  }

  void mix(int n_actions, const Number* policy, int /*count*/, Number* mixed) override {
    const Moments pooled = pool_actions(n_actions, policy);
    mixed[0] = pooled.count;
    mixed[1] = pooled.mean;
    mixed[2] = pooled.squares;
  }

  void mix_adjoint(int n_actions, const Number* policy, int /*count*/, const Number* d_mixed,
                   Number* d_policy) override {
    const Moments d_pooled{d_mixed[0], d_mixed[1], d_mixed[2]};
    const PoolAdjoint adjoint(pool_actions(n_actions, policy), d_pooled);
    for (int a = 0; a < n_actions; a++) {
      d_policy[a] = adjoint.add(policy[a], this->of_action(a), this->d_of_action(a));
    }
  }

  bool is_sharpe_;
  std::vector<Moments> pooled_;  // Each action's statistic before its own reward is added.
};

}  // namespace irlnx
