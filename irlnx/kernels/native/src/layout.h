// A world's transitions, arranged for blocks of states that are backed up together.
//
// Each state's distinct successors get numbered slots, so that a successor is fetched once however
// many actions lead to it. A block has as many slots as its widest state needs, so that one wide
// row pads only its own block. Actions are taken in tiles of four, whose sums fit in registers. An
// outcome is a slot that a tile reaches from some state of the block, with a probability for each
// action and state.
//
// Consecutive blocks form a chunk, which is one thread's task. The adjoint of a chunk adds up its
// successors' adjoints in messages of its own, so that no two threads write to the same place. To
// keep the messages few, and the successors in the cache, neighbours are given nearby rows.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace irlnx {

// A world as JAX passes it: see `Job`.
template <class Real>
struct World {
  int n_states;
  int n_actions;
  size_t n_transitions;
  const int32_t* pair;
  const int32_t* target;
  const Real* probability;
  const bool* allowed;
  const bool* terminal;

  bool is_same_as(const World& other) const {
    return pair == other.pair && target == other.target && probability == other.probability &&
           allowed == other.allowed && terminal == other.terminal;
  }
};

constexpr int kTile = 4;

// Returns the number of tiles that hold this many actions.
constexpr int tiles_for(int n_actions) { return (n_actions + kTile - 1) / kTile; }

struct Outcome {
  int32_t slot;      // Counted from the block's first slot.
  uint32_t actions;  // A bit for each action of the tile that has the outcome.
};

// Marks a row that only fills up a block. It is treated as a terminal state.
constexpr int32_t kPadding = -1;

template <class Real>
class Layout {
 public:
  // The states in a block: as many as `Lanes` holds.
  static constexpr int kWidth = 64 / sizeof(Real);

  // The blocks in a chunk, unless that would give a layer more than the most chunks.
  static constexpr int kChunkBlocks = 16;
  static constexpr int kMostChunks = 256;

  struct alignas(64) Chances {
    Real of[kTile][kWidth];
  };

  // Lays out `world`, reusing this object's memory. With `layered`, the world must be acyclic.
  // `backwards` asks for the predecessors too, which only an adjoint needs.
  void build(const World<Real>& world, bool layered, bool backwards);

  int n_layers() const { return static_cast<int>(first_chunk.size()) - 1; }
  int n_blocks() const { return static_cast<int>(state.size() / kWidth); }

  std::vector<int32_t> state;  // In each row.
  bool keeps_order = true;     // Whether row s has state s.

  // Layer h has the states whose longest path has h steps. If the layout is not layered, all the
  // states form one layer.
  std::vector<int32_t> first_chunk;  // [layers + 1]
  std::vector<int32_t> first_block;  // [chunks + 1]

  std::vector<uint32_t> first_slot;  // [blocks + 1]
  std::vector<uint32_t> successor;   // [slots, kWidth]: a row. An unused slot points to row 0.
  int most_slots = 0;                // In any one block.

  std::vector<uint32_t> first_outcome;  // [blocks * tiles + 1]
  std::vector<Outcome> outcomes;
  std::vector<Chances> probability;  // [outcomes]

  std::vector<uint32_t> first_message;  // [chunks + 1]
  std::vector<uint32_t> message;        // [slots, kWidth]: where each successor's adjoint goes.

  // For each row, the messages that are meant for it, padded with the number after the last one.
  std::vector<uint32_t> first_source;  // [blocks + 1]
  std::vector<uint32_t> source;        // [sources, kWidth]

 private:
  void sort_transitions(const World<Real>& world);
  void find_heights(const World<Real>& world);
  bool is_scattered(const World<Real>& world) const;
  void order_by_search(const World<Real>& world);
  void order_states(const World<Real>& world, bool layered);
  void add_slots(const World<Real>& world, int block);
  void add_outcomes(const World<Real>& world, int block);
  void add_messages(int chunk);
  void find_sources();

  std::vector<uint32_t> first_transition_;  // [S * A + 1]: into `transitions_`.
  std::vector<uint32_t> transitions_;       // Those that can happen, in the order of their pairs.
  std::vector<int32_t> slot_;               // The slot of each of `transitions_`.
  std::vector<int32_t> height_;             // [S]
  std::vector<int32_t> order_;              // [S]: the states, in the order in which they get rows.
  std::vector<uint32_t> row_;               // [S]
  std::vector<int32_t> slots_used_;         // [rows]
  std::vector<size_t> latest_place_;        // [S]: one past the last place that points to a state.
  std::vector<size_t> latest_outcome_;      // [most_slots]: one past the last outcome of a slot.
  std::vector<uint32_t> latest_message_;    // [rows]: one past the last message to a row.
  std::vector<int64_t> recipient_;          // [messages]: a row, or kPadding.
};

}  // namespace irlnx
