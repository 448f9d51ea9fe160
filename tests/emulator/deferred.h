// Work that the emulator puts off for as long as the hardware might.
#pragma once

#include <functional>
#include <vector>

#include "machine.h"

namespace emulator {

typedef std::function<void()> Work;

void defer(Queue queue, Work work);
void defer_to_device(Work work);
// Hands all that this thread has queued to the device.
void abandon(Queue queue);

// The products that this thread has issued and not yet waited for.
std::vector<Product> &pending_products();

// Applies a swizzle of `row_bytes` (0 for none) to a shared address.
inline uint32_t swizzle(uint32_t address, int row_bytes) {
  return row_bytes ? address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4 : address;
}

}  // namespace emulator
