// The order in which linear_sm90.cu takes its tiles.
//
// A cluster's tile is a *band* of 256 rows by 192 classes. The bands are taken in *groups* whose x
// stays in L2 while the weight streams past. A group's tiles are numbered band first, and dealt out
// in turn to the *workers*, each of which is the same warpgroup in both blocks of a cluster. The
// size of a group divides the number of workers, so a worker keeps to one band in each group, and
// hands in one partial result for it.
#pragma once

#include "core/language.h"

namespace loss {

constexpr int RANKS = 2, BLOCK_ROWS = 128, BAND_ROWS = RANKS * BLOCK_ROWS, TILE_CLASSES = 192;

struct Schedule {
  int bands, tiles_per_band, workers, max_group_bands;
};

struct Group {
  int index, first_band, bands;  // bands is 0 past the last
};

HOST_DEVICE Group next_group(const Schedule &s, Group previous = {-1, 0, 0}) {
  const int first = previous.first_band + previous.bands;
  int bands = (int)min64(s.max_group_bands, s.bands - first);
  while (bands > 0 && s.workers % bands != 0) bands--;
  return {previous.index + 1, first, bands};
}

HOST_DEVICE Group group_of_band(const Schedule &s, int band) {
  Group group = next_group(s);
  while (group.first_band + group.bands <= band) group = next_group(s, group);
  return group;
}

DEVICE int tile_count(const Schedule &s, Group group) { return group.bands * s.tiles_per_band; }
DEVICE int band_of(Group group, int tile) { return group.first_band + tile % group.bands; }
DEVICE int first_class_of(Group group, int tile) { return tile / group.bands * TILE_CLASSES; }

// Where the worker that has `tile` puts its result for the band's first row.
HOST_DEVICE int64_t partial_index(const Schedule &s, Group group, int tile) {
  return ((int64_t)group.index * s.workers + tile % s.workers) * BAND_ROWS;
}

}  // namespace loss
