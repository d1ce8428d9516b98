// Backward induction for one member of a batch at a time, and its adjoint.
//
// The work is a sequence of stages. Under a horizon a stage is one time, in all states. In an
// acyclic world it is one layer of states, whose time is the most steps that can lead to it. A
// stage is cut into chunks of blocks, in a way that depends only on the world. Threads share the
// chunks, each chunk has sums of its own, and those are added in order. So the number of threads
// changes nothing.
//
// The adjoint runs through the stages in the other order. Each chunk leaves a message for each of
// its successors, with an adjoint of that state's values, and the successors later gather them.

#pragma once

#include <memory>
#include <vector>

#include "agent.h"
#include "team.h"
#include "workspace.h"

namespace irlnx {

template <class Number>
class Induction {
 public:
  using Real = typename Number::Real;
  static constexpr int kWidth = Lanes<Real>::kCount;
  static_assert(kWidth == Layout<Real>::kWidth && Layout<Real>::kMostChunks <= Team::kMostTasks);

  explicit Induction(const Job& job)
      : job_(job),
        settings_(job.settings),
        n_states_(job.terminal.size),
        n_actions_(job.allowed.size / job.terminal.size),
        is_layered_(job.settings.steps == 0),
        has_adjoint_(job.query == Query::kPullback || job.query == Query::kGradient) {}

  // Fills the job's outputs for one member, with the help of `team`.
  void solve(int64_t member, Team& team) {
    member_ = member;
    weights_ = input(job_.weights);
    q_ = job_.batch.part<Real>(job_.q, member);
    load_world();
    load_agents(team.size());
    load_reward();
    // Each chunk has the gradient in the parameters and then the log-likelihood, in whole cache
    // lines.
    sums_length_ = (job_.parameters.value.size + 16) / 8 * 8;
    sums_.assign(most_chunks_ * sums_length_, 0);
    induct(n_stages(), has_adjoint_ ? 1 : 0, team);
    if (has_adjoint_) take_adjoint(team);
    write_results();
  }

 private:
  // One member's part of an input. Either pointer is null if the job lacks that array.
  struct Source {
    const Real* value;
    const Real* tangent;
  };

  struct Stage {
    int time;
    int first_chunk;
    int n_chunks;
    int row;  // The time at which its Q is observed, or -1 if it is not.
  };

  int n_stages() const { return is_layered_ ? layout_.n_layers() : settings_.steps; }

  Stage stage_at(int time) const {
    const int32_t* first = &layout_.first_chunk[is_layered_ ? n_stages() - 1 - time : 0];
    const int row = is_layered_ ? 0 : time;
    return {time, first[0], first[1] - first[0], row < settings_.times ? row : -1};
  }

  // Returns how many floats a state's values take at `time`, and the length of a row of them.
  int floats_at(int time) const { return kPlanes<Number> * columns_at(settings_, time); }
  int length_at(int time) const { return row_length<Real>(floats_at(time)); }

  // All the layers of an acyclic world share one table of values, and one of messages.
  Rows<Real> values_at(int time) const { return workspace_->tape.at(is_layered_ ? 1 : time); }

  Rows<Real> messages_to(int time) const {
    if (is_layered_) return {workspace_->messages[0].data(), size_t(length_at(n_stages()))};
    return {workspace_->messages[time % 2].data(), size_t(length_at(time))};
  }

  static Lanes<Real>* planes(Number* numbers) { return reinterpret_cast<Lanes<Real>*>(numbers); }

  // Computes the values at the times from `end` - 1 down to `first`.
  void induct(int end, int first, Team& team) {
    if (end == n_stages() && !is_layered_) {
      Agent<Number>& agent = *agents_[0];
      for (Number& x : agent.now) x = Number(agent.recursion->ended());
      for (int block = 0; block < layout_.n_blocks(); block++) {
        values_at(end).store(size_t(block) * kWidth, floats_at(end), planes(agent.now.data()));
      }
    }
    for (int time = end - 1; time >= first; time--) run(stage_at(time), &Induction::step, team);
  }

  void take_adjoint(Team& team) {
    const int spacing = workspace_->tape.spacing();
    for (int time = 0; time < n_stages(); time++) {
      if (!is_layered_ && time > 0 && time % spacing == 0) {
        induct(std::min(time + spacing, n_stages()), time + 1, team);
      }
      const size_t nobody = layout_.first_message.back();  // The padding of `source` points here.
      messages_to(time + 1).clear(nobody, nobody + 1);
      run(stage_at(time), &Induction::step_adjoint, team);
    }
  }

  using Sweep = double (Induction::*)(const Stage&, int, Agent<Number>&);

  void run(const Stage& stage, Sweep sweep, Team& team) {
    const auto task = [&](int chunk, int worker) {
      double* sums = &sums_[chunk * sums_length_];
      sums[job_.parameters.value.size] +=
          (this->*sweep)(stage, stage.first_chunk + chunk, *agents_[worker]);
      agents_[worker]->parameters.flush(sums);
    };
    team.each(stage.n_chunks, std::cref(task));
  }

  // Takes the backward step in one chunk. It returns the log-likelihood there,
  // unless an adjoint will follow and find that.
  double step(const Stage& stage, int chunk, Agent<Number>& agent) {
    const int count = columns_at(settings_, stage.time);
    const Rows<Real> later = values_at(stage.time + 1);
    const Rows<Real> now = count > 0 ? values_at(stage.time) : Rows<Real>{};
    Block<Number> block = blank_block(stage, agent);
    Number total(0);
    for (int b = layout_.first_block[chunk]; b < layout_.first_block[chunk + 1]; b++) {
      fetch(b, later, block);
      agent.recursion->action_values(block, agent.q.data());
      if (stage.row >= 0 && !has_adjoint_) total += observe(stage.row, b, block, agent);
      if (count > 0) {
        agent.recursion->back_up(block, agent.q.data(), count, agent.now.data());
        now.store(size_t(b) * kWidth, kPlanes<Number> * count, planes(agent.now.data()));
      }
      agent.backup.stop_sharing();
    }
    return answer(total).sum();
  }

  // Takes the adjoint of `step`, and returns the chunk's log-likelihood.
  double step_adjoint(const Stage& stage, int chunk, Agent<Number>& agent) {
    const int count = columns_at(settings_, stage.time);
    const Rows<Real> later = values_at(stage.time + 1);
    const Rows<Real> inbox = messages_to(stage.time);
    const Rows<Real> outbox = messages_to(stage.time + 1);
    outbox.clear(layout_.first_message[chunk], layout_.first_message[chunk + 1]);
    Block<Number> block = blank_block(stage, agent);
    Number* const d_now = agent.now.data();
    Number total(0);
    for (int b = layout_.first_block[chunk]; b < layout_.first_block[chunk + 1]; b++) {
      fetch(b, later, block);
      for (int i = 0; i < block.n_slots * block.stride; i++) block.d_later[i] = Number(0);
      agent.d_q.fill(Number(0));
      agent.recursion->action_values(block, agent.q.data());
      if (stage.row >= 0) total += observe(stage.row, b, block, agent);
      if (count > 0) {
        std::fill_n(d_now, length_at(stage.time) / kPlanes<Number>, Number(0));
        for (size_t i = layout_.first_source[b]; i < layout_.first_source[b + 1]; i++) {
          inbox.template gather<true>(&layout_.source[i * kWidth], kPlanes<Number> * count,
                                      planes(d_now));
        }
        agent.recursion->back_up_adjoint(block, agent.q.data(), count, d_now, agent.d_q.data());
      }
      agent.recursion->action_values_adjoint(block, agent.d_q.data());
      for (int k = 0; k < block.n_slots; k++) {
        outbox.add(&layout_.message[(size_t(layout_.first_slot[b]) + k) * kWidth],
                   floats_at(stage.time + 1), planes(block.d_later + k * block.stride));
      }
      agent.backup.stop_sharing();
    }
    return answer(total).sum();
  }

  // Does what the query asks with the Q of block `b`, and returns the block's log-likelihood.
  IRLNX_INLINE Number observe(int row, int b, const Block<Number>& block, Agent<Number>& agent) {
    const size_t first = size_t(row) * n_actions_ * n_states_;
    if (job_.query == Query::kQ) {
      const Lanes<Real> forbidden(job_.has_tangents ? 0 : -std::numeric_limits<Real>::infinity());
      for (int a = 0; a < n_actions_; a++) {
        write(select(block.allows(a), answer(agent.q[a]), forbidden), b,
              q_ + first + a * n_states_);
      }
      return Number(0);
    }
    if (job_.query == Query::kPullback) {
      for (int a = 0; a < n_actions_; a++) {
        agent.d_q[a] = select(block.allows(a), read(weights_, first + a * n_states_, b), Number(0));
      }
      return Number(0);
    }
    Number nan_unless_finite(0);
    for (int a = 0; a < n_actions_; a++) {
      agent.weights[a] = read(weights_, first + a * n_states_, b);
      nan_unless_finite += Lanes<Real>(0) * agent.q[a];
    }
    agent.backup.share(agent.q.data(), agent.choices.softmax, row);
    Number* d_q = has_adjoint_ ? agent.d_q.data() : nullptr;
    Number score = agent.choices.score(block, agent.q.data(), agent.weights.data(), row, d_q);
    if (is_aggregator(settings_.criterion)) {
      score += Number(agent.choices.impossible(block, agent.q.data(), agent.weights.data()));
    }
    return score + nan_unless_finite;
  }

  // Returns a block with what is the same throughout a stage. `fetch` sets the rest.
  Block<Number> blank_block(const Stage& stage, Agent<Number>& agent) const {
    Block<Number> block{};
    block.time = stage.time;
    block.n_actions = n_actions_;
    block.outcomes = layout_.outcomes.data();
    block.probability = layout_.probability.data();
    block.stride = int(values_at(stage.time + 1).length) / kPlanes<Number>;
    block.later = agent.later.data();
    block.d_later = agent.d_later.data();
    return block;
  }

  // Points `block` at block number `b`, and gathers its successors' values from `later`.
  IRLNX_INLINE void fetch(int b, const Rows<Real>& later, Block<Number>& block) {
    const size_t first = size_t(b) * n_actions_;
    block.barrier = &barrier(b, 0);
    block.terminal = &terminal_[b];
    block.reward = &reward_[first];
    block.d_reward = has_adjoint_ ? &d_reward_[first] : nullptr;
    block.first_outcome = &layout_.first_outcome[size_t(b) * tiles_for(n_actions_)];
    block.n_slots = layout_.first_slot[b + 1] - layout_.first_slot[b];
    const uint32_t* successors = layout_.successor.data() + size_t(layout_.first_slot[b]) * kWidth;
    const int floats = floats_at(block.time + 1);
    for (int k = 0; k < block.n_slots; k++) {
      later.template gather<false>(successors + k * kWidth, floats,
                                   planes(block.later + k * block.stride));
    }
  }

  // Tells whether block `b` has consecutive states in all its lanes.
  bool is_contiguous(int b) const {
    return layout_.keeps_order && size_t(b + 1) * kWidth <= n_states_;
  }

  // Returns the entries of an array over the states that belong to block `b`, with 0 for padding.
  IRLNX_INLINE Lanes<Real> read(const Real* by_state, int b) const {
    if (is_contiguous(b)) return Lanes<Real>::load(by_state + size_t(b) * kWidth);
    const int32_t* states = &layout_.state[size_t(b) * kWidth];
    if (states[kWidth - 1] != kPadding) return load_each(by_state, states);
    Real each[kWidth] = {};
    for (int i = 0; i < kWidth && states[i] != kPadding; i++) each[i] = by_state[states[i]];
    return Lanes<Real>::load(each);
  }

  IRLNX_INLINE Number read(const Source& source, size_t first, int b) const {
    const bool has_tangent = kPlanes<Number> > 1 && source.tangent;
    const Lanes<Real> tangent = has_tangent ? read(source.tangent + first, b) : Lanes<Real>(0);
    return make_number<Number>(read(source.value + first, b), tangent);
  }

  IRLNX_INLINE void write(const Lanes<Real>& x, int b, Real* by_state) const {
    if (is_contiguous(b)) return x.store(by_state + size_t(b) * kWidth);
    const int32_t* states = &layout_.state[size_t(b) * kWidth];
    Real each[kWidth];
    x.store(each);
    for (int i = 0; i < kWidth && states[i] != kPadding; i++) by_state[states[i]] = each[i];
  }

  Source input(const Input& given) const {
    return {job_.batch.part<Real>(given.value, member_),
            job_.batch.part<Real>(given.tangent, member_)};
  }

  // Lays out the member's world and makes room to solve it, unless the last member had the same.
  void load_world() {
    const Batch& batch = job_.batch;
    const World<Real> world{int(n_states_),
                            n_actions_,
                            job_.probability.size,
                            batch.part<int32_t>(job_.pair, member_),
                            batch.part<int32_t>(job_.target, member_),
                            batch.part<Real>(job_.probability, member_),
                            batch.part<bool>(job_.allowed, member_),
                            batch.part<bool>(job_.terminal, member_)};
    if (world.is_same_as(world_)) return;
    world_ = world;
    workspace_->lay_out(world, is_layered_, has_adjoint_);
    load_masks();

    const int longest = length_at(n_stages());
    const auto length = [&](int time) { return is_layered_ ? longest : length_at(time); };
    workspace_->tape.plan(layout_.state.size(), is_layered_ ? 1 : n_stages(), has_adjoint_, length);
    for (int i = 0; has_adjoint_ && i < (is_layered_ ? 1 : 2); i++) {
      workspace_->messages[i].reserve((size_t(layout_.first_message.back()) + 1) * longest);
    }
    most_chunks_ = 0;
    for (int time = 0; time < (is_layered_ ? n_stages() : 1); time++) {
      most_chunks_ = std::max<size_t>(most_chunks_, stage_at(time).n_chunks);
    }
  }

  Lanes<Real>& barrier(int b, int a) {
    return barrier_[size_t(b) * tiles_for(n_actions_) * kTile + a];
  }

  void load_masks() {
    const Lanes<Real> barred(-std::numeric_limits<Real>::infinity());
    barrier_.assign(size_t(layout_.n_blocks()) * tiles_for(n_actions_) * kTile, barred);
    terminal_.resize(layout_.n_blocks());
    for (int b = 0; b < layout_.n_blocks(); b++) {
      const auto mask_of = [&](const bool* by_state, bool for_padding) {
        Real flags[kWidth];
        for (int i = 0; i < kWidth; i++) {
          const int32_t s = layout_.state[size_t(b) * kWidth + i];
          flags[i] = s == kPadding ? for_padding : by_state[s];
        }
        return Lanes<Real>::load(flags) > Lanes<Real>(0);
      };
      terminal_[b] = mask_of(world_.terminal, true);
      for (int a = 0; a < n_actions_; a++) {
        barrier(b, a) =
            select(mask_of(world_.allowed + a * n_states_, a == 0), Lanes<Real>(0), barred);
      }
    }
  }

  void load_agents(size_t count) {
    while (agents_.size() < count) {
      agents_.push_back(std::make_unique<Agent<Number>>(
          settings_, n_actions_, job_.parameters.value.size, job_.parameter_gradient.size > 0));
    }
    const Source parameters = input(job_.parameters);
    const size_t stride = length_at(n_stages()) / kPlanes<Number>;
    for (const auto& agent : agents_) {
      agent->parameters.point_at(parameters.value, parameters.tangent);
      agent->now.resize(stride, Number(0));
      agent->later.resize(stride * layout_.most_slots, Number(0));
      if (has_adjoint_) agent->d_later.resize(stride * layout_.most_slots, Number(0));
    }
  }

  // Returns `x` where action `a` of block `b` is a real choice, and zero elsewhere.
  template <class T>
  IRLNX_INLINE T where_real(int b, int a, const T& x) {
    return select(terminal_[b], T(0), select(barrier(b, a) == Lanes<Real>(0), x, T(0)));
  }

  void load_reward() {
    const Source reward = input(job_.reward);
    reward_.resize(size_t(layout_.n_blocks()) * n_actions_);
    for (int b = 0; b < layout_.n_blocks(); b++) {
      for (int a = 0; a < n_actions_; a++) {
        reward_[size_t(b) * n_actions_ + a] = where_real(b, a, read(reward, a * n_states_, b));
      }
    }
    if (has_adjoint_) d_reward_.assign(reward_.size(), Number(0));
  }

  void write_results() {
    const size_t n_parameters = job_.parameters.value.size;
    for (size_t chunk = 1; chunk < most_chunks_; chunk++) {
      for (size_t i = 0; i <= n_parameters; i++) sums_[i] += sums_[chunk * sums_length_ + i];
    }
    if (Real* total = job_.batch.part<Real>(job_.log_likelihood, member_))
      *total = sums_[n_parameters];
    if (!has_adjoint_) return;
    std::copy_n(sums_.data(), job_.parameter_gradient.size,
                job_.batch.part<Real>(job_.parameter_gradient, member_));
    Real* gradient = job_.batch.part<Real>(job_.reward_gradient, member_);
    for (int b = 0; b < layout_.n_blocks(); b++) {
      for (int a = 0; a < n_actions_; a++) {
        const Number& d_reward = d_reward_[size_t(b) * n_actions_ + a];
        write(where_real(b, a, answer(d_reward)), b, gradient + a * n_states_);
      }
    }
  }

  const Job& job_;
  const Settings settings_;
  const size_t n_states_;
  const int n_actions_;
  const bool is_layered_;
  const bool has_adjoint_;

  int64_t member_ = 0;
  Source weights_{};
  Real* q_ = nullptr;

  World<Real> world_{};
  typename Workspace<Real>::Loan workspace_ = Workspace<Real>::borrow();
  const Layout<Real>& layout_ = workspace_->layout;
  std::vector<Lanes<Real>> barrier_;  // [blocks, tiles * kTile]
  std::vector<Mask<Real>> terminal_;  // [blocks]
  std::vector<Number> reward_;        // [blocks, A]
  std::vector<Number> d_reward_;
  std::vector<double> sums_;  // [chunks, sums_length_]
  size_t sums_length_ = 0;
  size_t most_chunks_ = 0;
  std::vector<std::unique_ptr<Agent<Number>>> agents_;  // One for each worker.
};

}  // namespace irlnx
