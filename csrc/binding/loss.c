#include "binding/binding.h"

PyMethodDef loss_methods[] = {{0}};
