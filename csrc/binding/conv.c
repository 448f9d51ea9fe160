#include "binding/binding.h"

PyMethodDef conv_methods[] = {{0}};
