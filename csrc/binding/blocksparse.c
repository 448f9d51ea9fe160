#include "binding/binding.h"

PyMethodDef blocksparse_methods[] = {{0}};
