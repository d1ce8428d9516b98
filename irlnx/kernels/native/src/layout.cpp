#include "layout.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace irlnx {

template <class Real>
void Layout<Real>::build(const World<Real>& world, bool layered, bool backwards) {
  sort_transitions(world);
  order_states(world, layered);
  slot_.resize(transitions_.size());
  slots_used_.assign(state.size(), 0);
  latest_place_.assign(world.n_states, 0);
  latest_outcome_.clear();
  first_slot.assign(1, 0);
  first_outcome.assign(1, 0);
  successor.clear();
  outcomes.clear();
  probability.clear();
  // These guesses spare most of the copying as the lists grow. Memory that is not used is free.
  successor.reserve(transitions_.size());
  probability.reserve(transitions_.size() / kWidth);
  most_slots = 0;
  for (int block = 0; block < n_blocks(); block++) {
    add_slots(world, block);
    add_outcomes(world, block);
  }
  if (successor.size() >= INT32_MAX) throw std::length_error("The world is too large.");
  if (!backwards) return;
  first_message.assign(1, 0);
  message.resize(successor.size());
  latest_message_.assign(state.size(), 0);
  recipient_.clear();
  for (int chunk = 0; chunk < first_chunk.back(); chunk++) add_messages(chunk);
  find_sources();
}

// Lists the transitions by their state and action, with a counting sort. Those of probability zero
// are left out, since a small world arrives as a full matrix.
template <class Real>
void Layout<Real>::sort_transitions(const World<Real>& world) {
  const size_t n_pairs = size_t(world.n_states) * world.n_actions;
  first_transition_.assign(n_pairs + 2, 0);
  for (size_t i = 0; i < world.n_transitions; i++) {
    if (world.probability[i] == 0) continue;
    if (size_t(world.pair[i]) >= n_pairs || uint32_t(world.target[i]) >= uint32_t(world.n_states)) {
      throw std::out_of_range("A transition names a state that the world does not have.");
    }
    first_transition_[world.pair[i] + 2]++;
  }
  std::partial_sum(first_transition_.begin(), first_transition_.end(), first_transition_.begin());
  transitions_.resize(first_transition_.back());
  for (size_t i = 0; i < world.n_transitions; i++) {
    if (world.probability[i] != 0) transitions_[first_transition_[world.pair[i] + 1]++] = i;
  }
}

// Finds the length of the longest path from each state, by a depth-first search.
template <class Real>
void Layout<Real>::find_heights(const World<Real>& world) {
  constexpr int32_t kUnseen = -1;
  constexpr int32_t kOnPath = -2;
  const auto first_of = [&](int32_t s) { return first_transition_[size_t(s) * world.n_actions]; };
  height_.assign(world.n_states, kUnseen);
  std::vector<std::pair<int32_t, uint32_t>> path;  // States, each with its next transition.
  for (int32_t root = world.n_states - 1; root >= 0; root--) {
    if (height_[root] == kUnseen) path.emplace_back(root, first_of(root));
    while (!path.empty()) {
      auto& [s, next] = path.back();
      height_[s] = kOnPath;
      const uint32_t end = first_of(s + 1);
      while (next < end && height_[world.target[transitions_[next]]] >= 0) next++;
      if (next < end) {
        const int32_t later = world.target[transitions_[next]];
        if (height_[later] == kOnPath) throw std::invalid_argument("The world has a cycle.");
        path.emplace_back(later, first_of(later));
        continue;
      }
      int32_t height = 0;
      for (uint32_t i = first_of(s); i < end; i++) {
        height = std::max(height, height_[world.target[transitions_[i]]] + 1);
      }
      height_[s] = height;
      path.pop_back();
    }
  }
}

// Tells whether most transitions lead far away, in the states' own order.
template <class Real>
bool Layout<Real>::is_scattered(const World<Real>& world) const {
  const int near = world.n_states / 8;
  if (near < kChunkBlocks * kWidth) return false;  // The values fit in the nearest cache anyway.
  size_t far = 0;
  for (int s = 0; s < world.n_states; s++) {
    const uint32_t* first = &first_transition_[size_t(s) * world.n_actions];
    for (uint32_t i = first[0]; i < first[world.n_actions]; i++) {
      far += std::abs(world.target[transitions_[i]] - s) > near;
    }
  }
  return 2 * far > transitions_.size();
}

// Orders the states as a breadth-first search meets them.
template <class Real>
void Layout<Real>::order_by_search(const World<Real>& world) {
  std::vector<char> is_met(world.n_states, false);
  size_t count = 0;
  size_t next = 0;
  const auto meet = [&](int32_t s) {
    if (!is_met[s]) order_[count++] = s;
    is_met[s] = true;
  };
  for (int32_t root = 0; root < world.n_states; root++) {
    for (meet(root); next < count; next++) {
      const uint32_t* first = &first_transition_[size_t(order_[next]) * world.n_actions];
      for (uint32_t i = first[0]; i < first[world.n_actions]; i++)
        meet(world.target[transitions_[i]]);
    }
  }
}

// Gives each state a row, so that each layer fills whole blocks, and cuts the layers into chunks.
template <class Real>
void Layout<Real>::order_states(const World<Real>& world, bool layered) {
  order_.resize(world.n_states);
  std::iota(order_.begin(), order_.end(), 0);
  height_.assign(world.n_states, 0);
  keeps_order = !layered && !is_scattered(world);
  if (layered) {
    find_heights(world);
  } else if (!keeps_order) {
    order_by_search(world);
  }

  std::vector<uint32_t> filled(1 + *std::max_element(height_.begin(), height_.end()), 0);
  row_.resize(world.n_states);
  for (const int32_t s : order_) row_[s] = filled[height_[s]]++;
  first_chunk.assign(1, 0);
  first_block.assign(1, 0);
  for (const uint32_t count : filled) {
    const int blocks = (count + kWidth - 1) / kWidth;
    const int size = std::max(kChunkBlocks, (blocks + kMostChunks - 1) / kMostChunks);
    for (int left = blocks; left > 0; left -= size) {
      first_block.push_back(first_block.back() + std::min(left, size));
    }
    first_chunk.push_back(first_block.size() - 1);
  }
  state.assign(size_t(first_block.back()) * kWidth, kPadding);
  for (int s = 0; s < world.n_states; s++) {
    row_[s] += first_block[first_chunk[height_[s]]] * kWidth;
    state[row_[s]] = s;
  }
}

// Numbers the distinct successors of each state of a block, in the order in which they appear.
template <class Real>
void Layout<Real>::add_slots(const World<Real>& world, int block) {
  const size_t start = successor.size();
  for (int lane = 0; lane < kWidth; lane++) {
    const size_t row = size_t(block) * kWidth + lane;
    if (state[row] == kPadding) break;
    const uint32_t* first = &first_transition_[size_t(state[row]) * world.n_actions];
    const uint32_t end = first[world.n_actions];
    size_t used = 0;
    for (uint32_t i = first[0]; i < end; i++) {
      const int32_t target = world.target[transitions_[i]];
      size_t place = latest_place_[target] - 1;
      const bool is_known = latest_place_[target] > start && place % kWidth == size_t(lane);
      if (!is_known) {
        place = start + used++ * kWidth + lane;
        if (place >= successor.size()) successor.resize(successor.size() + kWidth, 0);
        successor[place] = row_[target];
        latest_place_[target] = place + 1;
      }
      slot_[i] = (place - start) / kWidth;
    }
    slots_used_[row] = used;
  }
  first_slot.push_back(successor.size() / kWidth);
  most_slots = std::max<int>(most_slots, first_slot[block + 1] - first_slot[block]);
}

// Lists the slots that each tile reaches from some state of a block, with their probabilities.
template <class Real>
void Layout<Real>::add_outcomes(const World<Real>& world, int block) {
  latest_outcome_.resize(most_slots, 0);
  for (int tile = 0; tile < tiles_for(world.n_actions); tile++) {
    const size_t start = outcomes.size();
    const int n_actions = std::min(kTile, world.n_actions - tile * kTile);
    for (int lane = 0; lane < kWidth; lane++) {
      const int32_t s = state[size_t(block) * kWidth + lane];
      if (s == kPadding) break;
      const uint32_t* first =
          &first_transition_[size_t(s) * world.n_actions + size_t(tile) * kTile];
      for (int a = 0; a < n_actions; a++) {
        for (uint32_t i = first[a]; i < first[a + 1]; i++) {
          size_t& end = latest_outcome_[slot_[i]];
          if (end <= start) {
            outcomes.push_back({slot_[i], 0});
            probability.emplace_back();
            end = outcomes.size();
          }
          outcomes[end - 1].actions |= 1U << a;
          probability[end - 1].of[a][lane] += world.probability[transitions_[i]];
        }
      }
    }
    first_outcome.push_back(outcomes.size());
  }
}

// Gives a chunk one message for each of its distinct successors. Unused slots write to a spare
// message for each lane, so that they do not all wait for one another.
template <class Real>
void Layout<Real>::add_messages(int chunk) {
  const uint32_t spare = first_message.back();
  recipient_.resize(spare + kWidth, kPadding);
  for (int block = first_block[chunk]; block < first_block[chunk + 1]; block++) {
    for (int lane = 0; lane < kWidth; lane++) {
      const uint32_t used_end = first_slot[block] + slots_used_[size_t(block) * kWidth + lane];
      for (uint32_t slot = first_slot[block]; slot < first_slot[block + 1]; slot++) {
        const size_t place = size_t(slot) * kWidth + lane;
        if (slot >= used_end) {
          message[place] = spare + lane;
          continue;
        }
        uint32_t& end = latest_message_[successor[place]];
        if (end <= spare) {
          recipient_.push_back(successor[place]);
          end = recipient_.size();
        }
        message[place] = end - 1;
      }
    }
  }
  first_message.push_back(recipient_.size());
}

// Lists the messages that each row receives.
template <class Real>
void Layout<Real>::find_sources() {
  std::vector<uint32_t> count(state.size(), 0);
  for (const int64_t row : recipient_) {
    if (row != kPadding) count[row]++;
  }
  first_source.assign(1, 0);
  for (auto block = count.begin(); block != count.end(); block += kWidth) {
    first_source.push_back(first_source.back() + *std::max_element(block, block + kWidth));
  }
  source.assign(size_t(first_source.back()) * kWidth, recipient_.size());
  std::fill(count.begin(), count.end(), 0);
  for (size_t i = 0; i < recipient_.size(); i++) {
    const int64_t row = recipient_[i];
    if (row == kPadding) continue;
    source[size_t(first_source[row / kWidth] + count[row]++) * kWidth + row % kWidth] = i;
  }
}

template class Layout<float>;
template class Layout<double>;

}  // namespace irlnx
