#include "binding/binding.h"

PyMethodDef attention_methods[] = {{0}};
