#include "binding/binding.h"

PyMethodDef layout_methods[] = {{0}};
