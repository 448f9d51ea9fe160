#include "binding/binding.h"

#include "blocksparse/matmul.h"

#define MEMBER(member) FIELD(MatmulParams, member)
#define PART(member, name) NAMED_FIELD(MatmulParams, member, name, false)

ENTRY_POINT(blocksparse_matmul, MatmulParams, MEMBER(a), MEMBER(b), PART(c, "out"), MEMBER(mode),
            MEMBER(trans_a), MEMBER(trans_b), MEMBER(trans_c), MEMBER(allow_tf32),
            LAYOUT_SIZES(MatmulParams), MEMBER(panels), MEMBER(steps), PART(tiles[0], "tiles_0"),
            PART(tiles[1], "tiles_1"), PART(tiles[2], "tiles_2"), PART(tiles[3], "tiles_3"),
            PART(tiles[4], "tiles_4"), PART(tiles[5], "tiles_5"),
            PART(outline.gather_width, "gather_width"), PART(outline.shortest, "shortest"),
            PART(outline.longest, "longest"), OPTIONAL(MatmulParams, numbers))

PyMethodDef matmul_methods[] = {METHOD(blocksparse_matmul), {0}};
