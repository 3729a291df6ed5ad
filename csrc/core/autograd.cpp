// The files of ops/ that need autograd's headers. PyTorch's headers take most of a file's time to
// compile, so the core is built as two units: this one and dispatch.cpp.
#define TORCHOPS_WITH_AUTOGRAD
#include "ops/autograd.cpp"
#include "ops/binary.cpp"
#include "ops/destination.cpp"
#include "ops/elementwise.cpp"
#include "ops/saved.cpp"
