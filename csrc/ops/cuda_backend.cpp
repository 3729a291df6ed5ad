// The entry to the CUDA library, and all that it knows of PyTorch.
#include <c10/cuda/CUDAStream.h>

#include "cuda/launch.h"

namespace torchops {

extern "C" __attribute__((visibility("default"))) const Backend torchops_backend = {
    [](const Call& call, const Forced& forced) {
      return plan_cuda(call, forced, cuda::multiprocessors());
    },
    [](const Call& call, const Plan& plan) {
      return cuda::launch(call, plan, c10::cuda::getCurrentCUDAStream());
    },
};

}  // namespace torchops
