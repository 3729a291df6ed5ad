// The files of ops/ that need autograd's headers. PyTorch's headers take most of a file's time to
// compile, so the core is built as two units: this one and dispatch.cpp.
#define TORCHOPS_WITH_AUTOGRAD
#include "ops/activation/op.cpp"
#include "ops/binary/op.cpp"
#include "ops/formula/op.cpp"
#include "runtime/destination.cpp"
#include "runtime/versions.cpp"
