#include "binding/binding.h"

#include "blocksparse/matmul.h"

#define MEMBER(member) FIELD(MatmulParams, member)

ENTRY_POINT(blocksparse_matmul, MatmulParams, MEMBER(a), MEMBER(b),
            NAMED_FIELD(MatmulParams, c, "out", false), MEMBER(mode), MEMBER(trans_a),
            MEMBER(trans_b), MEMBER(trans_c), MEMBER(allow_tf32), MEMBER(layout.heads),
            MEMBER(layout.rows), MEMBER(layout.columns), MEMBER(layout.block), MEMBER(layout.nnz),
            MEMBER(panels), MEMBER(steps), MEMBER(tiles[0]), MEMBER(tiles[1]), MEMBER(tiles[2]),
            MEMBER(tiles[3]), MEMBER(tiles[4]), MEMBER(tiles[5]), MEMBER(outline.run),
            MEMBER(outline.shortest), MEMBER(outline.longest), OPTIONAL(MatmulParams, numbers))

PyMethodDef matmul_methods[] = {METHOD(blocksparse_matmul), {0}};
