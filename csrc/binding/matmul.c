#include "binding/binding.h"

PyMethodDef matmul_methods[] = {{0}};
