// The arrays that JAX passes to a call, and the batch over which they broadcast.

#pragma once

#include <cstddef>
#include <cstdint>

namespace irlnx {

// An array whose first axes are for the batch. Where such an axis has length 1, members share it.
struct Operand {
  void* data = nullptr;
  const int64_t* batch_shape = nullptr;
  size_t size = 0;  // The entries that one member has. An operand that is absent has none.
};

// The batch of a call, whose members are numbered in row-major order.
struct Batch {
  int rank = 0;
  const int64_t* shape = nullptr;

  int64_t size() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++) count *= shape[axis];
    return count;
  }

  // Returns the entries of `operand` that belong to one member, or null if it is absent.
  template <class T>
  T* part(const Operand& operand, int64_t member) const {
    if (operand.size == 0) return nullptr;
    size_t offset = 0;
    size_t stride = operand.size;
    for (int axis = rank - 1; axis >= 0; axis--) {
      if (operand.batch_shape[axis] > 1) offset += member % shape[axis] * stride;
      stride *= operand.batch_shape[axis];
      member /= shape[axis];
    }
    return static_cast<T*>(operand.data) + offset;
  }
};

}  // namespace irlnx
